"""Fourier transforms, and arithmetic on complex numbers."""

from collections.abc import Callable

import numpy as np

from opkiln.host.registry import host_operator

_ARITHMETIC: dict[str, np.ufunc] = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}


@host_operator
def fourier(signal: np.ndarray, length: np.ndarray, *, transform: str, axis: int) -> list[np.ndarray]:
    """The last axis of the signal and of the result holds a real part, or a real and an imaginary one."""
    # NumPy imports its FFT on first use, so this table is not made until a model needs it.
    transforms: dict[str, Callable[..., np.ndarray]] = {
        "fft": np.fft.fft,
        "ifft": np.fft.ifft,
        "rfft": np.fft.rfft,
        "irfft": np.fft.irfft,
    }
    is_double = signal.dtype == np.float64
    numbers = np.ascontiguousarray(signal, np.float64 if is_double else np.float32)
    if signal.shape[-1] == 2:
        numbers = numbers.view(np.complex128 if is_double else np.complex64)
    result = np.ascontiguousarray(transforms[transform](numbers, int(length), axis))
    return [result.view(result.real.dtype).astype(signal.dtype)]


@host_operator
def rfft2d(x: np.ndarray, *, lengths: tuple[int, int]) -> list[np.ndarray]:
    return [np.fft.rfft2(x.astype(np.float64), lengths).astype(np.complex64)]


@host_operator
def complex_arithmetic(a: np.ndarray, b: np.ndarray, *, function: str) -> list[np.ndarray]:
    return [_ARITHMETIC[function](a, b)]


@host_operator
def real(x: np.ndarray) -> list[np.ndarray]:
    return [x.real.copy()]


@host_operator
def imag(x: np.ndarray) -> list[np.ndarray]:
    return [x.imag.copy()]


@host_operator
def complex_abs(x: np.ndarray) -> list[np.ndarray]:
    return [np.abs(x)]
