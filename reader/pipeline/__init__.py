"""What one worker does: prefetch blocks, shuffle, run the stages and collate."""
