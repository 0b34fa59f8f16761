"""The Ray side: the cluster, the Ray Train workers, and the shard and scoring actors."""
