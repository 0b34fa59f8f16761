"""What CPU kernels are built from: compiling, vectors, copies, hashes and threads."""
