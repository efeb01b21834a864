"""Tensor, file and format utilities that hold no reconstruction logic.

This is the lowest layer, and it provides four guarantees to the others. Constants follow the dtype
and the device of their input, also under ``torch.export`` (``tensors``, ``tracing``). Products keep
full precision under autocast (``precision``). Temporary memory does not grow with the batch
(``chunks``). Files are versioned and written atomically (``formats``, ``files``).
"""
