"""A distributed 3-d FFT of numpy arrays, in a program that uses mpi4py.

    mpirun -n 4 python examples/pencil_fft.py [--size 128]

Each rank holds a pencil, which is whole along one axis. Between the 1-d FFTs, the ranks of a row or
a column of the process grid transpose their pencils. The program does that with densecoll and with
MPI's Alltoallw on subarray types, checks both against numpy, and times the transposes.
"""

import argparse
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

import collectives

# isort: split
from mpi4py import MPI

Array = np.ndarray[Any, Any]
Transpose = Callable[[], object]


def by_densecoll(comm: MPI.Comm, source: Array, split: int, target: Array, join: int) -> Transpose:
    group = collectives.from_mpi4py(comm)
    x, out = torch.from_numpy(source), torch.from_numpy(target)  # These share the arrays' memory.
    return lambda: collectives.all_to_all(x, split, join, group=group, out=out)


def by_alltoallw(comm: MPI.Comm, source: Array, split: int, target: Array, join: int) -> Transpose:
    def parts(array: Array, axis: int) -> Any:
        shape, starts, types = list(array.shape), [0, 0, 0], []
        shape[axis] //= comm.size
        for rank in range(comm.size):
            starts[axis] = rank * shape[axis]
            types.append(MPI.C_DOUBLE_COMPLEX.Create_subarray(array.shape, shape, starts).Commit())
        return [array, [1] * comm.size, [0] * comm.size, types]

    sent, received = parts(source, split), parts(target, join)
    return lambda: comm.Alltoallw(sent, received)


def seconds(transposes: list[Transpose]) -> float:
    MPI.COMM_WORLD.Barrier()
    began = MPI.Wtime()
    for transpose in transposes:
        transpose()
    return float(MPI.COMM_WORLD.allreduce(MPI.Wtime() - began, MPI.MAX))


def main() -> None:
    parser = argparse.ArgumentParser(description="A distributed 3-d FFT.")
    parser.add_argument("--size", type=int, default=128, help="points along each axis")
    n, world = parser.parse_args().size, MPI.COMM_WORLD
    rows, columns = MPI.Compute_dims(world.size, 2)
    if n < 1 or n % rows or n % columns:
        parser.error(f"--size must be a multiple of both sides of the {rows} x {columns} grid.")
    collectives.from_mpi4py(world)  # The rows and the columns become its subgroups.
    row, column = divmod(world.rank, columns)
    in_row, in_column = world.Split(row), world.Split(column)
    a, b = n // rows, n // columns
    my_rows, my_columns = slice(row * a, (row + 1) * a), slice(column * b, (column + 1) * b)

    whole = np.random.default_rng(0).standard_normal((n, n, n))
    wanted = np.fft.fftn(whole)[:, my_rows, my_columns]
    z, y, x = (np.empty(shape, complex) for shape in ((a, b, n), (a, n, b), (n, a, b)))
    ways = {
        name: [way(in_row, z, 2, y, 1), way(in_column, y, 1, x, 0)]
        for name, way in (("densecoll", by_densecoll), ("Alltoallw", by_alltoallw))
    }
    for z_to_y, y_to_x in ways.values():
        y[:], x[:] = np.nan, np.nan
        z[:] = np.fft.fft(whole[my_rows, my_columns], axis=2)
        z_to_y()
        y[:] = np.fft.fft(y, axis=1)
        y_to_x()
        np.testing.assert_allclose(np.fft.fft(x, axis=0), wanted, rtol=0, atol=1e-9 * n**1.5)

    rounds = [[seconds(transposes) for transposes in ways.values()] for _ in range(21)]
    if world.rank == 0:
        print(f"A {n}^3 FFT on a {rows} x {columns} grid agrees with numpy. Its transposes take:")
        for name, times in zip(ways, zip(*rounds, strict=True), strict=True):
            print(f"{name:10}{1e3 * statistics.median(times):8.2f} ms")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
