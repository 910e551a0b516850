"""Checked batches on the device, from tensors or from a DataLoader."""

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from treeattn.codes import Codes
from treeattn.functional import Input
from treeattn.nn.tree_attention import TreeAttention
from treeattn.train.process_group import ProcessGroup
from treeattn.train.seeds import derive, reseed
from treeattn.train.trainer import shuffled

SAMPLE_ROWS = 4096
SAMPLE_NUMBERS = 2**22  # fewer rows make the sample, if they are large


class Batch(NamedTuple):
    x: Input
    y: Tensor
    weight: Tensor | None

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        x, y, weight = self
        x = Codes(change(x.codes), x.ranges) if isinstance(x, Codes) else change(x)
        return Batch(x, change(y), None if weight is None else change(weight))

    def to(self, device: torch.device) -> "Batch":
        x, y, weight = self.map(lambda tensor: tensor.to(device, non_blocking=device.type != "cpu"))
        return Batch(Codes(x.codes, x.ranges.to(device)) if isinstance(x, Codes) else x, y, weight)

    @property
    def inputs(self) -> Tensor:
        return self.x.codes if isinstance(self.x, Codes) else self.x


class Batches(ABC):
    """Batches for a network of `dtype`, whose weights have a mean of 1."""

    sample: Batch  # enough rows for statistics
    targets: Tensor  # all of them, or the sample's
    per_pass: int | None  # the number of batches, if it is known
    rows_per_batch: float

    def __init__(
        self, device: torch.device, dtype: torch.dtype, seed: int, group: ProcessGroup
    ) -> None:
        self.device, self.dtype, self.seed, self.group = device, dtype, seed, group
        self._mean_weight = 1.0

    @abstractmethod
    def expect(self, head: TreeAttention) -> None:
        """Makes targets that do not suit this layer an error."""

    @abstractmethod
    def training(self, start: int) -> Iterator[Batch]:
        """This process's endless batches, from step `start` on."""

    @abstractmethod
    def once(self) -> Iterator[Batch]:
        """Every row."""

    @abstractmethod
    def some(self, rows: int) -> Iterator[Batch]:
        """This process's share of about so many rows, none of them twice."""

    @abstractmethod
    def identity(self) -> int | None:
        """A number that tells other data from this."""

    def _weigh(self, weight: Tensor | None) -> None:
        if weight is not None:
            self._mean_weight = weight.double().mean().item()
            if self._mean_weight == 0:
                raise ValueError("the sample weights are all zero")

    def _cast(self, batch: Batch) -> Batch:
        x, y, weight = batch
        if isinstance(x, Tensor) and x.is_floating_point():
            x = x.to(self.dtype)
        return Batch(x, y, None if weight is None else (weight / self._mean_weight).to(self.dtype))


class TensorBatches(Batches):
    """Data in memory. The processes of a process group share each batch between them."""

    def __init__(self, data: Batch, batch_size: int, *settings: Any) -> None:
        super().__init__(*settings)
        self._rows, self._batch_size = len(data.y), batch_size
        self._weigh(data.weight)
        self._data, self.targets = data.to(self.device), data.y
        self.per_pass = -(-self._rows // (batch_size * self.group.size))
        self.rows_per_batch = self._rows / self.per_pass
        self.sample = self._take(self._drawn(_sample_rows(data)))

    def expect(self, head: TreeAttention) -> None:
        _check_targets(self._data.y, head)

    def training(self, start: int) -> Iterator[Batch]:
        rank, size = self.group.rank, self.group.size
        generator = torch.Generator().manual_seed(self.seed)
        batches = shuffled(self._rows, self._batch_size * size, generator, self.device)
        for rows in islice(batches, start, None):
            yield self._take(rows if size == 1 else rows[rank % len(rows) :: size])

    def once(self) -> Iterator[Batch]:
        return self._in_batches(torch.arange(self._rows, device=self.device))

    def some(self, rows: int) -> Iterator[Batch]:
        share = self._drawn(rows)[self.group.rank :: self.group.size]
        return self._in_batches(share) if len(share) else iter(())

    def identity(self) -> int:
        checksum = 0
        for batch in self.once():
            for tensor in (batch.inputs, batch.y, batch.weight):
                if tensor is not None:
                    content = tensor.cpu().contiguous().view(torch.uint8)
                    checksum = zlib.crc32(content.numpy().data, checksum)
        return checksum

    def _drawn(self, rows: int) -> Tensor:
        generator = torch.Generator().manual_seed(self.seed)
        return torch.randperm(self._rows, generator=generator, device="cpu")[:rows].to(self.device)

    def _in_batches(self, rows: Tensor) -> Iterator[Batch]:
        return map(self._take, rows.split(max(self._batch_size, len(self.sample.y))))

    def _take(self, rows: Tensor) -> Batch:
        return self._cast(self._data.map(lambda tensor: tensor.index_select(0, rows)))


class LoaderBatches(Batches):
    """A DataLoader, of which a few batches are held at a time. Each process reads its own."""

    def __init__(self, loader: Iterable[Any], *settings: Any) -> None:
        super().__init__(*settings)
        self._loader = loader
        self._head: TreeAttention | None = None
        self._exact = isinstance(loader, DataLoader) and not isinstance(
            loader.dataset, IterableDataset
        )
        try:
            self.per_pass = len(loader)  # type: ignore[arg-type]
        except TypeError:
            self.per_pass = None
        batches: list[Batch] = []
        for item in self._read(0):
            batches.append(_unpack(item))
            if sum(len(batch.y) for batch in batches) >= _sample_rows(batches[0]):
                break
        sample = _join(batches)
        self._weigh(sample.weight)
        self.sample, self.targets = self._cast(sample.to(self.device)), sample.y
        self.rows_per_batch = len(sample.y) / len(batches) * self.group.size

    def expect(self, head: TreeAttention) -> None:
        _check_targets(self.sample.y, head)
        self._head = head

    def training(self, start: int) -> Iterator[Batch]:
        first, skip = divmod(start, self.per_pass) if self._exact and self.per_pass else (0, start)
        items = (item for number in count(first) for item in self._read(number))
        return map(self._prepare, islice(items, skip, None))

    def once(self) -> Iterator[Batch]:
        return map(self._prepare, self._read(0))

    def some(self, rows: int) -> Iterator[Batch]:
        return islice(self.once(), math.ceil(rows / self.rows_per_batch))

    def identity(self) -> int | None:
        return self.per_pass

    def _prepare(self, item: Any) -> Batch:
        batch = _unpack(item)
        if self._head is not None:
            _check_targets(batch.y, self._head)
        return self._cast(batch.to(self.device))

    def _read(self, number: int) -> Iterator[Any]:
        """One pass, whose shuffling and augmentation follow from the seed and its number."""
        seed = derive(self.seed, self.group.rank, number)
        batch_sampler = getattr(self._loader, "batch_sampler", None)
        samplers = (getattr(owner, "sampler", None) for owner in (self._loader, batch_sampler))
        for part in (self._loader, batch_sampler, *samplers):
            if hasattr(part, "set_epoch"):
                part.set_epoch(number)  # type: ignore[union-attr]
            if isinstance(generator := getattr(part, "generator", None), torch.Generator):
                generator.manual_seed(seed)
        reseed(seed)
        read = 0
        for read, item in enumerate(self._loader, 1):
            yield item
            reseed(seed + read)
        if not read:
            raise ValueError("the DataLoader gives no batches")


def as_batches(x: Any, y: Any, weight: Any, batch_size: int, *settings: Any) -> Batches:
    """Of `x`, `y` and `weight`, or of the DataLoader `x`. `settings` are those of `Batches`."""
    if y is not None:
        if isinstance(x, DataLoader):
            raise ValueError("a DataLoader gives the targets, so y must be left out")
        return TensorBatches(_checked(x, y, weight), batch_size, *settings)
    if isinstance(x, Codes) or hasattr(x, "__array__") or not isinstance(x, Iterable):
        raise ValueError("y is missing; it can be left out only where x is a DataLoader")
    if isinstance(x, Iterator):
        raise ValueError("an iterator can be read only once; pass a DataLoader or a list")
    if weight is not None:
        raise ValueError("a DataLoader gives its weights itself, in batches of (x, y, weight)")
    return LoaderBatches(x, *settings)


def _sample_rows(batch: Batch) -> int:
    return min(SAMPLE_ROWS, max(64, SAMPLE_NUMBERS // max(1, batch.inputs[0].numel())))


def _join(batches: list[Batch]) -> Batch:
    """The batches of the first one's shape, as one."""
    first = batches[0]
    batches = [batch for batch in batches if batch.inputs.shape[1:] == first.inputs.shape[1:]]
    inputs = torch.cat([batch.inputs for batch in batches])
    weights = [batch.weight for batch in batches if batch.weight is not None]
    return Batch(
        Codes(inputs, first.x.ranges) if isinstance(first.x, Codes) else inputs,
        torch.cat([batch.y for batch in batches]),
        torch.cat(weights) if weights else None,
    )


def _unpack(item: Any) -> Batch:
    if not isinstance(item, tuple | list) or len(item) not in (2, 3):
        raise ValueError(
            f"a DataLoader's batch must be (x, y) or (x, y, weight), but is a {type(item).__name__}"
            + (f" of {len(item)}" if isinstance(item, tuple | list) else "")
        )
    return _checked(*item)


def _checked(x: Any, y: Any, weight: Any = None) -> Batch:
    x = x if isinstance(x, Codes) else _tensor(x, "x")
    batch = Batch(x, _tensor(y, "y"), None if weight is None else _tensor(weight, "sample_weight"))
    inputs, y, weight = batch.inputs, batch.y, batch.weight
    if len(inputs) != len(y):
        raise ValueError(f"x has {len(inputs)} rows, but y has {len(y)}")
    if not inputs.numel():
        raise ValueError(f"x is empty: its shape is {list(inputs.shape)}")
    if inputs.is_floating_point() and inputs.max().isnan():
        raise ValueError(
            "x holds NaN, which a network cannot take; fill it in, or use the estimators, which "
            "route missing values"
        )
    if weight is not None:
        if weight.shape != (len(y),):
            raise ValueError(
                f"sample_weight must have the shape [{len(y)}], but has {list(weight.shape)}"
            )
        if not (weight.isfinite() & (weight >= 0)).all():
            raise ValueError("sample_weight must be finite and not negative")
    return batch


def _tensor(values: Any, name: str) -> Tensor:
    if not isinstance(values, Tensor):
        array = np.asarray(values)
        if array.dtype.kind not in "fiub":
            raise ValueError(
                f"{name} must hold numbers, but holds {array.dtype}; the estimators take labels "
                "and categories"
            )
        values = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
    if values.dim() == 0:
        raise ValueError(f"{name} must have a dimension of rows, but is one number")
    return values.detach()


def _check_targets(y: Tensor, head: TreeAttention) -> None:
    if head.leaf_kind == "values":
        if not y.isfinite().all():
            raise ValueError("y must be finite, but holds NaN or an infinity")
    elif head.leaf_kind == "bits":
        if ((y < 0) | (y > 1)).any():
            raise ValueError(
                "y must hold bits from 0 to 1, or NaN where one does not matter; for other "
                "targets, build the layer with leaves='classes' or leaves='values'"
            )
    elif y.is_floating_point():
        raise ValueError(f"y must hold class indices, which are integers, but is {y.dtype}")
    else:
        low, high = map(int, y.long().aminmax())
        if low < 0 or high >= head.out_features:
            raise ValueError(
                f"y must hold class indices from 0 to {head.out_features - 1}, "
                f"but has them from {low} to {high}"
            )
