"""`cuda_graphs=true`: replaying passes and updates as CUDA graphs, where that cannot change a result."""
