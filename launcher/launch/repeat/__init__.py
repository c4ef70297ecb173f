"""Finding the cause of a failed GPU kernel, such as a device-side assert.

The GPU reports it at some later call, and the process cannot use the GPU again. So the worker hands over the
micro-batches that may be at fault, and the agent has a new process repeat them with blocking launches.
"""
