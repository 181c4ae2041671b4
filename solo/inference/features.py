"""Running any MODEL over a collection of images."""

import collections
import contextlib
import copy
import functools
import math
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from solo import machine, progress
from solo.backbones.build import feature_width
from solo.backbones.families import adapter_for
from solo.backbones.layers import earlier_block, features_at, tokens_at
from solo.backbones.spec import BackboneSpec, Hints, Network, Resizer, Stored
from solo.backbones.store import Model, network_of, read_model
from solo.batch import NO_LABEL
from solo.config.auto import LARGE_SIDE, DatasetStats
from solo.config.blocks.views import Shape, shape_in_words
from solo.data import skipping
from solo.data.decode.decoder import Decoder, UnreadableImage
from solo.data.decode.values import DETECT, NoData
from solo.data.loader import Pipeline, default_workers
from solo.data.order import Job
from solo.data.sources.base import Source
from solo.data.sources.large_arrays import constant
from solo.data.statistics import is_off_scale, measure_images, measure_scale, share_mostly_cut
from solo.data.tiles import mean_of_each_image
from solo.errors import ConfigError, DataError, log, out_of_memory_as_error
from solo.inference import sharing, team
from solo.inference.model_input import ModelInput, with_input
from solo.inference.sharing import Positions
from solo.inference.team import Task, Team
from solo.terminal import printable

_BATCH_SIZE = 128
_EXAMINED = 64  # images of each source
_EXAMPLES = 3  # of unreadable images
_FEW_LONG_IMAGES = 0.1  # of all
_USUAL_TILES = 8  # of one image
_WORTH_ALL_GPUS = 10_000  # images, for which `--devices auto` starts more processes
_PRECISIONS = {
    **dict.fromkeys(("32-true", "32"), torch.float32),
    **dict.fromkeys(("bf16-mixed", "bf16"), torch.bfloat16),
    **dict.fromkeys(("16-mixed", "16"), torch.float16),
}


class Features(NamedTuple):
    """Of the readable images of one batch, on the CPU."""

    indexes: np.ndarray
    pooled: Tensor  # (B, D)
    patches: Tensor | None  # (B, L, D)

    def arrays(self) -> dict[str, np.ndarray]:
        """Under the names that they have in a file."""
        arrays = {"embeddings": self.pooled, "patches": self.patches}
        return {name: rows.numpy() for name, rows in arrays.items() if rows is not None}


class Computed(NamedTuple):
    """What has become of some images, in whichever process."""

    features: Features | None  # None if none could be read, or if they have been written
    tried: int
    unreadable: int
    skipped: skipping.Skipped
    absent: list[int]  # those whose bytes were not to be had, which may be this node's fault
    answers: Sequence[tuple[int, Any]] = ()  # of a decoder or a detector, in place of features


class Loaded(NamedTuple):
    """One batch, on the device. With tiles, an image has a row for each."""

    asked: np.ndarray
    found: np.ndarray  # those that could be read
    images: Tensor  # normalised
    sizes: Tensor | None  # the height and width of each image as it is stored, but upright


Results = Generator[Computed, None, None]
Work = Callable[["Extractor", Iterable[Any]], Results]  # from tasks to their results


class Extractor:
    """A backbone, fed as its spec says: its own size, fit, value range and normalisation."""

    def __init__(
        self,
        model: Model | nn.Module,
        *,
        device: str = "auto",
        batch_size: int | None = None,
        workers: int | None = None,
        size: int | Sequence[int] | None = None,
        precision: str = "32-true",
        fit: str | None = None,
        tile_size: int | None = None,
        value_range: Sequence[float] | None = None,
        nodata: NoData = None,
        layer: int | None = None,
        shares_value_range: bool = True,
        resizer: Resizer | None = None,
        **hints: Any,
    ) -> None:
        """The arguments from `device` to `layer` are the commands' flags.

        Args:
            model: a MODEL, or what `load_backbone` returned.
            shares_value_range: for a model that knows only 8-bit images, fit one value range to
                the first deeper ones that it sees, as to training images. Otherwise they must
                each show the same scale, so that no file's features depend on another's values.
            resizer: in place of the model's own. A head that may be exported is fitted on Pillow's.
            hints: the arguments of `load_backbone`.
        """
        for name, value, lowest in (("batch-size", batch_size, 1), ("workers", workers, 0)):
            if value is not None and value < lowest:
                raise ConfigError(f"--{name} must be at least {lowest}, not {value}.")
        self.device = _device(device)
        self.dtype = _compute_dtype(precision, self.device)
        self.name = "the network" if isinstance(model, nn.Module) else os.fspath(model)
        net, self.network, self.step = _network(model, hints)
        self.layer = None if layer is None else earlier_block(adapter_for(net), layer, "--layer")
        spec = with_input(vars(net)["spec"], size, fit, tile_size, resizer)
        if size is not None:
            feature_width(net.cpu(), spec, [spec.size], "--size")
        if nodata is not None:
            spec = replace(spec, nodata=nodata if nodata == DETECT else float(nodata))
        if value_range is not None:
            spec = _with_value_range(spec, _checked_range(value_range))
        self.spec = spec
        self.net = net.to(self.device).eval()
        self.batch_size = batch_size or _default_batch_size(spec.input_shape)
        self.is_quiet = False  # it neither examines the images nor reports on them
        self._shares_value_range = shares_value_range
        self._warns_of_cropping = fit is None
        self._examined: list[Source] = []
        self._has_announced = False
        self._asked_workers = workers
        self.pipeline = Pipeline(
            spec.mean,
            spec.std,
            self.input.decoder(),
            workers=default_workers(self.device) if workers is None else workers,
            device=self.device,
        )

    @property
    def input(self) -> ModelInput:
        """Which network runs, and what it sees of an image."""
        return ModelInput.of(self.spec, self.network, self.layer)

    def stored(self) -> Stored:
        """The backbone to save, so that it is later fed as it is here."""
        weights = dict(self.net.state_dict())
        return Stored(self.spec, weights, network=self.network, released=self.network)

    def replaced(
        self, net: nn.Module | None = None, spec: BackboneSpec | None = None
    ) -> "Extractor":
        """A copy with another network, size or fit. It decodes images in the same way."""
        other = copy.copy(self)
        other.net = self.net if net is None else net.to(self.device).eval()
        other.spec = spec or self.spec
        return other

    def for_other_images(self) -> "Extractor":
        """A copy whose value range and size may be settled without a change to this one."""
        other = self.replaced()
        other.pipeline = replace(self.pipeline, skipped={})
        other._examined = []
        return other

    def examine(self, source: Source, title: str) -> None:
        """Settle the value range of deep images, and warn of what the model will not see."""
        if self.is_quiet or source in self._examined:
            return
        self._examined.append(source)
        spec = self.spec
        decoder = ModelInput.of(_with_value_range(spec, spec.value_range)).decoder()
        try:
            facts = measure_images(source, decoder, _EXAMINED)
        except DataError:  # running the model will say what is wrong
            return
        if facts.deep and spec.eight_bit and not spec.value_range:
            self._set_value_range(source, decoder, facts, title)
        elif not spec.value_range and is_off_scale(facts, spec.mean, spec.std):
            log.warning(
                f"The images in {title} have the mean {facts.mean} and the standard deviation "
                f"{facts.std}, but {self.name} expects about {spec.mean} and {spec.std}. Set "
                "--value-range LOW HIGH to the values that are black and white."
            )
        cut = share_mostly_cut(facts, spec.input_shape[1] / spec.input_shape[0])
        if self._warns_of_cropping and spec.fit == "center" and cut > _FEW_LONG_IMAGES:
            self._warns_of_cropping = False
            log.warning(
                f"{self.name} was stored to see the centre of an image, which leaves out a third "
                f"or more of {cut:.0%} of those in {title}. --fit whole shows it all."
            )

    def _set_value_range(
        self, sample: Source, decoder: Decoder, facts: DatasetStats, title: str
    ) -> None:
        value_range = facts.value_range
        if not self._shares_value_range:
            value_range = measure_scale(sample, decoder, _EXAMINED)
            if value_range is None:
                suited = " ".join(f"{end:g}" for end in facts.value_range or ()) or "LOW HIGH"
                raise DataError(
                    f"{title} has images with over 8 bits that do not show which values are black "
                    f"and white, and {self.name} knows only 8-bit images. Add --value-range "
                    f"{suited}, and give the same for all images that you will compare."
                )
        self.spec = _with_value_range(self.spec, value_range)
        self.pipeline.decoder = self.input.decoder()
        if value_range:
            log.warning(
                f"{title} has images with over 8 bits, so values from {value_range[0]:g} to "
                f"{value_range[1]:g} are read as black to white. --value-range LOW HIGH sets "
                "another range."
            )

    @property
    def images_in_a_batch(self) -> int:
        return math.ceil(self.batch_size / (_USUAL_TILES if self.spec.fit == "tiles" else 1))

    def images(self, source: Source, indexes: np.ndarray) -> Iterator[tuple[np.ndarray, Tensor]]:
        """(indexes, normalised images) in order, without those that cannot be read.

        With tiles, an image's index comes once for each.
        """
        with contextlib.closing(self.loaded(source, [indexes])) as batches:
            yield from ((found, images) for _, found, images, _ in batches if len(found))

    def loaded(
        self, source: Source, runs: Iterable[Positions], with_sizes: bool = False
    ) -> Generator[Loaded, None, None]:
        marked = copy.copy(source)
        marked.labels = constant(len(source), 0, np.int32)  # an unreadable image loses its label
        asked: collections.deque[np.ndarray] = collections.deque()

        def jobs() -> Iterator[Job]:
            for run in runs:
                for batch in sharing.slices(run, self.images_in_a_batch):
                    asked.append(sharing.as_array(batch))
                    yield Job(0, asked[-1])

        batches = self.pipeline.streamed(marked, self.input.view_set(), jobs())
        with contextlib.closing(batches):
            for batch in batches:
                readable = batch.targets != NO_LABEL
                found = batch.indexes[readable].cpu().numpy()
                geometry = batch.geometry if with_sizes else None
                sizes = geometry.image_sizes[0][readable] if geometry else None
                yield Loaded(asked.popleft(), found, batch.views[0][readable], sizes)

    def account(self, source: Source, asked: np.ndarray, found: np.ndarray) -> Computed:
        """Of the images that were `asked` for since the last call, as yet without their results."""
        skipped = self.pipeline.skipped
        lost = np.setdiff1d(asked, found).tolist() if skipped else []
        absent = [index for index in lost if _is_absent(source, index)]
        reasons = dict(sorted(skipped.items()))  # threads meet them in any order
        skipped.clear()
        return Computed(None, len(asked), len(lost), reasons, absent)

    def batches(self, source: Source, title: str, patches: bool = False) -> Iterator[Features]:
        """It warns of unreadable images at the end, and raises if there was no other."""
        self.check_patches(patches)
        self.examine(source, title)
        self.announce()
        results = self.computed(source, sharing.runs_of(source, self.images_in_a_batch), patches)
        with contextlib.closing(self.counted(results, source, title, len(source))) as counted:
            yield from (result.features for result in counted if result.features)

    def check_patches(self, patches: bool) -> None:
        if patches and self.spec.fit == "tiles":
            raise ConfigError("Patch features need --fit center or --fit whole, and not tiles.")

    def computed(self, source: Source, runs: Sequence[Positions], patches: bool) -> Results:
        """A result for each batch of each run, in order, from all of the command's devices."""
        members = self.team_for(sum(map(len, runs)))
        tasks = sharing.tasks_of(source, runs, self.images_in_a_batch, members)
        return self.spread(functools.partial(compute, source, patches), tasks, source)

    def team_for(self, images: int) -> Team:
        """The processes that will compute the features of that many images."""
        members = team.current.get() or Team()
        is_first_gpu = self.device == torch.device("cuda") and not torch.cuda.current_device()
        if members.may_grow and not members.helpers and is_first_gpu and images >= _WORTH_ALL_GPUS:
            members.start_helpers(torch.cuda.device_count())
        return members

    def spread(self, work: Work, tasks: Sequence[Task], source: Source) -> Results:
        """As `Team.spread`. Each process gives `work` its own copy of this extractor."""
        members = team.current.get()
        if not (members and members.helpers and len(tasks) > 1):
            return work(self, (task.what for task in tasks))
        threads = torch.get_num_threads()

        def their_work() -> team.Work:
            portable = copy.copy(self)
            portable.net = copy.deepcopy(self.net).cpu()
            portable.pipeline = replace(self.pipeline, skipped={})
            portable._examined = []
            return functools.partial(portable._as_helper, work, threads)

        # The loader reads far ahead in a bucket, and would take all those tasks for this process.
        waits = bool(source.remote_bytes)
        return members.spread(
            functools.partial(self._share, work, threads), their_work, tasks, waits
        )

    def _as_helper(self, work: Work, threads: int, tasks: Iterable[Any]) -> Results:
        self.device = self.pipeline.device = _device(self.device.type)
        self.net.to(self.device)
        is_gpu = self.device.type == "cuda"
        with torch.cuda.device(self.device) if is_gpu else contextlib.nullcontext():
            yield from self._share(work, threads, tasks)

    def _share(self, work: Work, threads: int, tasks: Iterable[Any]) -> Results:
        """Do this process's tasks with its share of the node's cores."""
        local_ranks = self.pipeline.local_ranks = (team.current.get() or Team()).seat.count
        if self._asked_workers is None:
            self.pipeline.workers = default_workers(self.device, local_ranks)
        before = torch.get_num_threads()
        if "OMP_NUM_THREADS" not in os.environ:
            threads = min(threads, machine.cores_for_rank(local_ranks))
        torch.set_num_threads(threads)
        try:
            yield from work(self, tasks)
        finally:
            torch.set_num_threads(before)

    def counted(
        self, results: Results, source: Source, title: str, total: int, has_others: bool = False
    ) -> Results:
        """`results` of `total` images, with a progress bar and then a word on the unreadable ones.

        It raises if no image can be read, unless the caller `has_others`.
        """
        unreadable = 0
        examples = skipping.Skipped()
        bar = tqdm(desc=title, total=total, unit="image", disable=None, leave=False)
        with bar, contextlib.closing(results):
            for result in results:
                for index in result.absent:
                    if not _is_absent(source, index):
                        raise DataError(
                            f"{source.name(index)} can be read by the first process, but could not "
                            "by the one that was to compute its features. Put the images at the "
                            "same path on every node, or in a bucket."
                        )
                if len(examples) < _EXAMPLES:
                    examples |= result.skipped
                unreadable += result.unreadable
                yield result
                bar.update(result.tried)
        if unreadable == total and not has_others:
            raise skipping.too_many(examples, f"{title}: no image can be read.")
        if examples and not self.is_quiet:
            name, why = next(iter(examples.items()))
            log.warning(
                "Left out %d images that cannot be read, such as %s: %s. `solo check` lists them.",
                *(unreadable, name, why),
            )

    def announce(self, what: str = "") -> None:
        """Say once which network runs, and on `what`, which by default is its `input`."""
        if not self.is_quiet and not self._has_announced:
            self._has_announced = True
            progress.note(f"{printable(self.name)}: {what or self.input}.")

    def _memory_remedy(self, _: BaseException) -> str:
        size = shape_in_words(self.spec.size)
        return (
            f" with {self.batch_size} images of {size} at a time. "
            "Lower --batch-size, --workers or --size."
        )

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    @torch.no_grad()
    def _run(self, indexes: np.ndarray, images: Tensor, patches: bool) -> Features:
        adapter = adapter_for(self.net)
        with self.autocast():
            if self.spec.fit == "tiles":
                batches = images.split(self.batch_size)
                parts = [features_at(adapter, batch, self.layer).float() for batch in batches]
                return Features(*mean_of_each_image(indexes, torch.cat(parts).cpu()), None)
            if not patches:
                return Features(
                    indexes, _on_the_host(features_at(adapter, images, self.layer)), None
                )
            tokens = tokens_at(adapter, images, self.layer)
            return Features(indexes, _on_the_host(tokens.pooled), _on_the_host(tokens.patches))

    def _check_finite(self, features: Features, source: Source) -> None:
        finite = features.pooled.isfinite().all(1)
        if features.patches is not None:
            finite &= features.patches.isfinite().flatten(1).all(1)
        if not finite.all():
            raise self.not_finite(source.name(int(features.indexes[~finite.numpy()][0])))

    def not_finite(self, image: str, what: str = "features") -> DataError:
        weights = self.net.state_dict().items()
        if broken := [name for name, tensor in weights if not tensor.isfinite().all()]:
            cause = f"Its weight {broken[0]} is not finite either. Use an earlier checkpoint."
        elif self.dtype == torch.float16:
            cause = "float16 may have overflowed. Try --precision bf16-mixed or 32-true."
        else:
            cause = "Its weights are finite, so check them and that image for extreme values."
        return DataError(
            f"The {what} of {self.name} are not finite (NaN or infinity) for {image}. {cause}"
        )

    def table(self, source: Source, title: str) -> tuple[np.ndarray, Tensor]:
        """The readable images' positions and (N, D) features, of which no second copy is made."""
        kept = []
        table = None
        rows = 0
        for found, pooled, _ in self.batches(source, title):
            table = pooled.new_empty((len(source), pooled.shape[1])) if table is None else table
            table[rows : rows + len(found)] = pooled
            kept.append(found)
            rows += len(found)
        assert table is not None
        return np.concatenate(kept), table[:rows]


def compute(
    source: Source, patches: bool, extractor: Extractor, runs: Iterable[Positions]
) -> Results:
    """A result for each batch of each run, in this process."""
    extractor.pipeline.skipped.clear()
    with (
        out_of_memory_as_error(extractor._memory_remedy),
        contextlib.closing(extractor.loaded(source, runs)) as batches,
    ):
        for asked, found, images, _ in batches:
            features = extractor._run(found, images, patches) if len(found) else None
            if features:
                extractor._check_finite(features, source)
            yield extractor.account(source, asked, found)._replace(features=features)


def _is_absent(source: Source, index: int) -> bool:
    try:
        source.stored(index)
    except UnreadableImage:
        return True
    return False


def _on_the_host(features: Tensor) -> Tensor:
    """Laid out as it would be after the way from another process."""
    return features.float().cpu().contiguous()


def _with_value_range(spec: BackboneSpec, value_range: list[float] | None) -> BackboneSpec:
    """None is the scale of the values' type. As in training, marks of missing pixels are found."""
    nodata = DETECT if spec.eight_bit and spec.nodata is None else spec.nodata
    return replace(spec, value_range=value_range, nodata=nodata, eight_bit=False)


def _checked_range(given: Sequence[float]) -> list[float]:
    if len(given) != 2 or not -math.inf < given[0] < given[1] < math.inf:
        raise ConfigError(f"--value-range must be LOW HIGH, with LOW below HIGH, not {given}.")
    return [float(value) for value in given]


def _network(
    model: Model | nn.Module, hints: dict[str, Any]
) -> tuple[nn.Module, Network | None, int | None]:
    """The network, which one it is if its method has two, and its step if it is a checkpoint's."""
    if isinstance(model, nn.Module):
        if given := [name for name, value in hints.items() if value is not None]:
            raise ConfigError(f"{given[0]} is no option for a network that is loaded already.")
        return copy.deepcopy(model), None, None
    method, backbone, network = (hints.pop(key, None) for key in ("method", "backbone", "network"))
    stored = read_model(model, Hints.of(method, backbone, hints, network))
    return network_of(stored, model), stored.network, stored.step


def _default_batch_size(shape: Shape) -> int:
    """Larger images come in smaller batches, which need about the same memory."""
    return min(max(_BATCH_SIZE * LARGE_SIDE**2 // math.prod(shape), 1), _BATCH_SIZE)


def _compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision == "auto":
        return torch.bfloat16 if machine.has_bf16(device.type) else torch.float32
    if str(precision) not in _PRECISIONS:
        raise ConfigError(
            f"--precision must be 32-true, bf16-mixed, 16-mixed or auto, not {precision}."
        )
    dtype = _PRECISIONS[str(precision)]
    if dtype == torch.bfloat16 and not machine.has_bf16(device.type):
        log.warning("This device has no bf16 instructions, so --precision %s is slow.", precision)
    return dtype


def _device(name: str) -> torch.device:
    if name == "cpu":
        return torch.device(name)
    asks_for_gpu = name.startswith(("cuda", "gpu"))
    gpus = machine.usable_gpus(f"--device is {name}" if asks_for_gpu else "")
    name = {"auto": "cuda" if gpus else "cpu", "gpu": "cuda"}.get(name, name)
    choices = ["cpu", *["cuda"][:gpus], *(f"cuda:{number}" for number in range(gpus))]
    if name not in choices:
        raise ConfigError(f"--device must be one of {', '.join(choices)} here, not {name}.")
    seat = (team.current.get() or Team()).seat
    if name == "cuda" and (seat.count > 1 or seat.gpus):
        return torch.device(name, seat.gpu(gpus))
    return torch.device(name)
