// How a recurrence with products is shared between threads.
//
// Directions and rows of the batch are independent, so each team of threads takes some of them
// and never waits for another team. Within a team each member takes some columns of the products,
// keeps their weights in its own cache, and meets the others at each step.
#pragma once

#include <vector>

#include "barrier.h"
#include "tiles.h"

namespace fxcast {

// What the forming of teams depends on.
struct Recurrence {
  Index directions, steps, batch, columns;
  Index elements, bytes;  // Of the weights that a step reads.
  double work;            // All multiply-adds.
  Index meetings = 1;     // In a step.
};

// Each of `sides` directions that run at once has `count` teams.
struct Teams {
  Index sides, count, members;

  Index threads() const { return sides * count * members; }
};

struct Seat {
  Index team, teams, member, members;
};

inline Teams form_teams(const Recurrence& recurrence, Index all_threads) {
  // Three threads do better to take the directions one after the other than to leave one idle.
  const Index sides = all_threads == 1 || all_threads == 3 ? 1 : recurrence.directions;
  const Index threads = all_threads / sides, batch = recurrence.batch;
  // A member's step must outweigh the meetings in it.
  const Index least_work = recurrence.meetings << 14;
  // Every team reads all the weights. That is cheap if it has many rows; or if they fit L2, or fit
  // L3 and serve many steps, and it has a row for every `kBytesARow` of them or a whole tile.
  constexpr Index kInL2 = 384 << 10, kInL3 = 2 << 20, kBytesARow = 128 << 10;
  constexpr Index kManySteps = 24, kManyRows = 24;
  const bool is_cached = recurrence.bytes <= (recurrence.steps >= kManySteps ? kInL3 : kInL2);
  const Index least_rows =
      is_cached ? std::clamp<Index>(ceil_div(recurrence.bytes, kBytesARow), 1, kTileRows)
                : kManyRows;
  const Index cheap_teams = batch / least_rows;
  Teams best{sides, 1, 1};
  for (Index count = 1; count <= std::min(threads, batch); ++count) {
    Index most = std::min(ceil_div(recurrence.columns, kPanel),
                          recurrence.elements * (batch / count) / least_work);
    Index members = std::clamp<Index>(most, 1, threads / count);
    Index gain = count * members - best.count * best.members;
    if (gain > 0 || (gain == 0 && count <= cheap_teams)) best = {sides, count, members};
  }
  return best;
}

// Calls `body(direction, seat, barrier)` for each seat of each direction's teams.
FXCAST_OUT_OF_LINE void for_seats(Index threads, const Recurrence& recurrence,
                                  Callback<Index, Seat, const Barrier&> body) {
  // Threads that must meet cost twice as much to wake as those of a product.
  const Index useful = useful_threads(threads, recurrence.work / 2);
  const Index wanted = form_teams(recurrence, useful).threads();
  std::vector<Arrivals> arrivals(wanted);
  const bool is_crowded = wanted > 1 && recurrence.steps > 1 && wanted > usable_cores();
  parallel(threads, wanted, [&](const Worker& worker) {
    const Teams teams = form_teams(recurrence, worker.count);  // The system may have given fewer.
    const Index sides = teams.sides;
    const Index place = worker.index / sides, team = place / teams.members;
    if (team >= teams.count) return;
    const Seat seat{team, teams.count, place % teams.members, teams.members};
    const Index first_side = worker.index % sides;
    const Barrier barrier(&arrivals[(team * sides + first_side) * seat.members], seat.member,
                          seat.members, worker, is_crowded);
    for (Index side = first_side; side < recurrence.directions; side += sides)
      body(side, seat, barrier);
  });
}

}  // namespace fxcast
