"""The implementation, in layers. Each imports only from itself and those listed after it.

api        the public functions
lowering   the choice of a path for each primitive, and its split over devices
arguments  checks of a call, which bring it to one layout
backends   the XLA path, and the custom call to the native kernels
core       the primitives and their rules
"""
