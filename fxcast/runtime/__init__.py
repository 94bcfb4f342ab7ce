"""What a transformed graph calls besides casts, for choices that need the real tensors."""
