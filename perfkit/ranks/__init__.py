"""Exchange of per-rank summaries through the torch.distributed store."""
