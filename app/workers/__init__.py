"""The Ray side: the driver, the cluster and the Ray Train workers."""
