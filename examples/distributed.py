"""Train a recurrent model on several processes, with DDP or FSDP2, on CPUs or GPUs.

torchrun --standalone --nproc-per-node 2 examples/distributed.py [--fsdp]
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel


class RunningSum(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.GRU(1, 32), nn.Linear(32, 1)

    def forward(self, input):
        return self.head(self.rnn(input)[0])


def train(args, device):
    torch.manual_seed(0)
    model = RunningSum().to(device)
    model = fully_shard(model) if args.fsdp else DistributedDataParallel(model)
    options = {"compiler": args.compiler}
    compiled = torch.compile(model, backend="fxcast", options=options)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

    torch.manual_seed(dist.get_rank())
    for step in range(1, args.steps + 1):
        input = torch.randn(10, 64, 1, device=device)
        loss = F.mse_loss(compiled(input), input.cumsum(0))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0 and (step == 1 or step % 20 == 0):
            print(f"step {step:4}  loss {loss.item():.4f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fsdp", action="store_true")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--compiler", default="inductor")
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    # DDP must be freed before its group, or it can deadlock with gloo's threads.
    train(args, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
