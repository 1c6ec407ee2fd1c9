"""An output folder, from a run's first write to its commit.

Unfinished work lives in `.genobeam/` inside it:

    claim.json   whose work this is, and which shards it may write
    drafts/      files that are still being written
    jobs/        the plan, for the workers
    tracks/      binned tracks, where a cluster's workers share no cache
    tables/      each shard's part of a table that the commit joins
    receipts/    one for each shard that was written whole
    next/        files that wait for the commit; shards too, while an old dataset stands
    swap.json    exists from the moment the commit, or a deletion, is decided until it is complete

A run may die between any two steps. So a name is recorded as genobeam's (in the claim, the swap
or the manifest) before its file appears, and stays recorded until that file is gone.
"""

import hashlib
import os
import posixpath
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import compress
from pathlib import PurePosixPath
from typing import TypeVar
from urllib.parse import quote, unquote

import pydantic
from pydantic import BaseModel

from genobeam import storage
from genobeam.dataset import layout
from genobeam.dataset.containers import CONTAINERS
from genobeam.dataset.layout import damage
from genobeam.dataset.manifest import (
    FileInfo,
    FileName,
    Identity,
    Manifest,
    ShardInfo,
    read_manifest,
)
from genobeam.errors import InputError, ValidationError, some
from genobeam.storage.threads import in_threads

M = TypeVar("M", bound=BaseModel)

LOCKS = "lock"
_CLAIM, _SWAP = "claim.json", "swap.json"
# In order of removal. Any other name in the work folder is left alone.
_WORK = ("drafts", "jobs", "tracks", "tables", "receipts", "next", _CLAIM, _SWAP)
_MARKS = (layout.MANIFEST, layout.STATISTICS)  # what readers take for a finished dataset


class _Claim(BaseModel):
    identity: Identity
    plan: str
    shards: list[FileName]
    replacing: bool

    @property
    def in_place(self) -> list[str]:
        """The names that it may write outside the work folder."""
        return [] if self.replacing else self.shards


class _Swap(BaseModel):
    remove: list[FileName]
    move: list[FileInfo]


@dataclass(frozen=True)
class Output:
    """The folder that a run writes to. It may hold a finished dataset meanwhile."""

    folder: str

    def path(self, *names: str) -> str:
        """Returns a path in the folder."""
        return storage.join(self.folder, *names)

    def work(self, *names: str) -> str:
        """Returns a path in the work folder."""
        return self.path(layout.WORK, *names)

    @property
    def drafts(self) -> str:
        """The folder for files that are still being written."""
        return self.work("drafts")

    def waiting(self, name: str) -> str:
        """Returns where a file waits for the commit, under a name that no shard glob matches."""
        return self.work("next", f"{name}.next")

    def put(self, path: str, pieces: Iterable[bytes]) -> tuple[int, str]:
        """Publishes a file, and returns its size and SHA-256."""
        return self.put_all([path], ((0, piece) for piece in pieces))[0]

    def put_all(
        self, paths: list[str], pieces: Iterable[tuple[int, bytes]]
    ) -> list[tuple[int, str]]:
        """Publishes files that are written side by side. Each piece has its file's position."""
        digests = [hashlib.sha256() for _ in paths]
        with ExitStack() as stack:
            files = [stack.enter_context(storage.publish(p, self.drafts)) for p in paths]
            for position, piece in pieces:
                try:
                    files[position].write(piece)
                except OSError as error:  # or the file that was opened last would be blamed
                    error.filename = files[position].name
                    raise
                digests[position].update(piece)
            sizes = [file.tell() for file in files]
        return [(size, digest.hexdigest()) for size, digest in zip(sizes, digests, strict=True)]

    def stage(self, name: str, pieces: Iterable[bytes]) -> FileInfo:
        """Writes a file that is to appear at the commit."""
        size, sha256 = self.put(self.waiting(name), pieces)
        return FileInfo(file=name, size=size, sha256=sha256)

    def claim(
        self,
        identity: Identity,
        plan: str,
        shards: set[str],
        others: set[str],
        orphans: set[str],
        overwrite: bool,
    ) -> bool:
        """Takes the folder for a run, keeping an earlier run's work if it had the same plan.

        `orphans` are the files of a dataset that stands there without its manifest.

        Returns:
            Whether a finished dataset stands there, which must stay whole until the commit.
        """
        old, earlier = read_manifest(self.folder), self._read(_CLAIM, _Claim)
        differs = earlier and earlier.identity.fingerprint != identity.fingerprint
        if earlier and differs and not overwrite and self.receipts():
            raise InputError(
                f"{self.folder} holds an unfinished run that differs: "
                f"{identity.changes_since(earlier.identity)}. Repeat that run's command to "
                "finish it, or add --overwrite to discard it."
            )
        if orphans and not overwrite:
            raise InputError(
                f"{self.folder} holds a dataset that has lost its {layout.MANIFEST}. Add "
                "--overwrite to replace it, or choose another --out."
            )
        claimed, replacing = earlier.in_place if earlier else [], old is not None
        owned = _names(old) | set(claimed) | orphans
        self._refuse_foreign_files(shards | others, owned)
        self._refuse_to_replace_inputs(identity, owned)
        if orphans or not (earlier and (earlier.plan, earlier.replacing) == (plan, replacing)):
            # The plan is the record of the orphans, so it goes last.
            left = owned - _names(old)
            self._remove(sorted(left, key=lambda n: (n not in _MARKS, n == layout.PLAN, n)))
            self.clear_work()
        storage.remove_tree(self.drafts)
        claim = _Claim(identity=identity, plan=plan, shards=sorted(shards), replacing=replacing)
        self._write(_CLAIM, claim)
        return replacing

    def has_work(self) -> bool:
        """Returns whether a run is here, or has left something."""
        return not storage.listing(self.work()).keys().isdisjoint((*_WORK, LOCKS))

    def is_claimed(self) -> bool:
        """Returns whether a run has begun to write here, and has not finished."""
        return storage.exists(self.work(_CLAIM))

    def tidy(self) -> None:
        """Clears the work folder, unless a run has shards to come back to."""
        claim = self._read(_CLAIM, _Claim)
        if not (claim and (self.receipts() or self._present(set(claim.in_place)))):
            self.clear_work()

    def receipts(self) -> set[str]:
        """Returns the shards that have a receipt."""
        names = (unquote(n.removesuffix(".json")) for n in storage.listing(self.work("receipts")))
        return {name if "/" in name else f"{layout.SHARDS}/{name}" for name in names}

    def receipt(self, shard_file: str) -> ShardInfo | None:
        """Returns a shard's receipt, if it has one."""
        return self._read(_receipt_name(shard_file), ShardInfo)

    def write_receipt(self, shard: ShardInfo) -> None:
        """Records that a shard was written whole."""
        self._write(_receipt_name(shard.file), shard)

    def revoke_receipt(self, shard_file: str) -> None:
        """Removes a shard's receipt, so that the next run writes it again."""
        storage.remove(self.work(_receipt_name(shard_file)))

    def commit(self, manifest: Manifest, waiting: list[str]) -> None:
        """Swaps the waiting files in, with statistics.json and then the manifest last."""
        old, claim = read_manifest(self.folder), self._read(_CLAIM, _Claim)
        self._refuse_foreign_files(
            _names(manifest), _names(old).union(claim.in_place if claim else ())
        )
        infos = {info.file: info for info in manifest.all_files}
        # `genobeam report` rewrites the report, so a checksum of it would soon be untrue.
        lasting = [info for info in manifest.files if info.file != layout.REPORT]
        content = manifest.model_copy(update={"files": lasting}).dump()
        infos[layout.MANIFEST] = self.stage(layout.MANIFEST, [content])
        moves = [*(name for name in waiting if name not in _MARKS), *reversed(_MARKS)]
        stale = sorted(_names(old) - _names(manifest))
        if self._has_report():
            stale.append(layout.REPORT)
        self._write(_SWAP, _Swap(remove=[*_MARKS, *stale], move=[infos[name] for name in moves]))
        if not self.finish_swap():
            raise ValidationError(
                f"Files in {self.work()} were changed during the run. Run the command again."
            )

    def delete(self, manifest: Manifest) -> None:
        """Deletes the dataset, by a swap that moves nothing in. A file that was edited stays."""

        def is_edited(info: FileInfo) -> bool:
            path, is_shard = self.path(info.file), "/" in info.file
            return storage.exists(path) and bool(damage(path, info, thorough=not is_shard))

        files = manifest.all_files
        edited = {info.file for info in compress(files, in_threads(is_edited, files))}
        names = sorted(
            _names(manifest) - edited, key=lambda n: (n != layout.MANIFEST, n not in _MARKS, n)
        )
        if self._has_report():
            names.append(layout.REPORT)
        self._write(_SWAP, _Swap(remove=names, move=[]))
        self.finish_swap()

    def finish_swap(self) -> bool:
        """Completes a commit or a deletion, from wherever it stopped.

        Returns:
            Whether a commit was completed.
        """
        if (swap := self._read(_SWAP, _Swap)) is None:
            return False
        if not swap.move:
            self._remove([*swap.remove, layout.PUBLISHED])
            self.clear_work()
            return False
        if not self._is_moved(swap.move[-1]):
            left = [info for info in swap.move if not self._is_moved(info)]
            if any(damage(self.waiting(info.file), info, thorough=False) for info in left):
                self._give_up(swap)
                return False
            moved = {info.file for info in swap.move} - {info.file for info in left}
            self._remove(name for name in swap.remove if name not in moved)
            for info in left:
                storage.move(self.waiting(info.file), self.path(info.file))
        self.clear_work()
        return True

    def clear_work(self) -> None:
        """Removes all unfinished work but the lock."""
        present = storage.listing(self.work())
        for name in _WORK:
            if name in present:
                storage.remove_tree(self.work(name))

    def _is_moved(self, info: FileInfo) -> bool:
        """Goes by checksum, since the old dataset may have a file of the same name and size."""
        return not storage.exists(self.waiting(info.file)) and not damage(
            self.path(info.file), info
        )

    def _give_up(self, swap: _Swap) -> None:
        """Drops a commit whose files are lost, with the mixture of old and new that it made."""
        if not storage.exists(self.path(layout.MANIFEST)):
            self._remove([*swap.remove, *(info.file for info in swap.move)])
        storage.remove(self.work(_SWAP))

    def _remove(self, names: Iterable[str]) -> None:
        for name in names:
            storage.remove(self.path(name))
            if not storage.is_remote(self.folder):  # an empty x.zarr would pass for a split
                with suppress(OSError):
                    for folder in PurePosixPath(name).parents[:-1]:
                        os.rmdir(self.path(str(folder)))

    def _present(self, names: set[str]) -> set[str]:
        """Returns the names that are taken, and any file that has the name of one's folder."""
        folders = {storage.parent(name) for name in names}
        found = {
            posixpath.join(folder, name)
            for folder in folders
            for name in storage.listing(self.path(folder))
        }
        tops = {folder.partition("/")[0] for folder in folders if folder}
        return (names & found) | {top for top in tops if storage.exists(self.path(top))}

    def shards(self) -> set[str]:
        """Returns the names that other programs' globs would take for records."""
        return {
            f"{container.folder}/{name}"
            for container in CONTAINERS.values()
            for name in storage.listing(self.path(container.folder))
            if name.endswith(container.suffix)
        }

    def _has_report(self) -> bool:
        path = self.path(layout.REPORT)
        return storage.exists(path) and not layout.is_foreign_report(path)

    def _refuse_foreign_files(self, names: set[str], owned: set[str]) -> None:
        in_the_way = (self.shards() - _tops(owned)) | self._present(names)
        if foreign := sorted(in_the_way - owned):
            raise InputError(
                f"{self.folder} holds files that genobeam did not write, and will not replace: "
                f"{some(foreign)}. Move them, or choose another --out."
            )

    def _refuse_to_replace_inputs(self, identity: Identity, owned: set[str]) -> None:
        def real(path: str) -> str:
            return path if storage.is_remote(path) else os.path.realpath(path)

        inside = storage.join(real(self.folder), "")
        for role, info in identity.inputs.items():
            if real(info.path).removeprefix(inside) in owned:
                raise InputError(
                    f"The input {role}, {info.path}, would be replaced. Copy it first."
                )

    def _read(self, name: str, model: type[M]) -> M | None:
        try:
            return model.model_validate_json(storage.read(self.work(name)))
        except (FileNotFoundError, NotADirectoryError, pydantic.ValidationError):
            return None

    def _write(self, name: str, content: BaseModel) -> None:
        storage.write(self.work(name), content.model_dump_json().encode(), self.drafts)


def strays(folder: str, manifest: Manifest) -> list[str]:
    """Returns a sentence for each shard that is not the dataset's."""
    output, listed = Output(folder), manifest.file_names()
    return [
        f"{output.path(name)} is not in the manifest, yet a glob would find it."
        for name in sorted(output.shards() - _tops(listed))
    ]


def _tops(names: set[str]) -> set[str]:
    """Returns the names cut to two levels, so that a Zarr group stands for its files."""
    return {"/".join(name.split("/")[:2]) for name in names}


def _names(manifest: Manifest | None) -> set[str]:
    return manifest.file_names() - {layout.REPORT} if manifest else set()


def _receipt_name(shard_file: str) -> str:
    name = shard_file.removeprefix(f"{layout.SHARDS}/")
    return f"receipts/{quote(name, safe='')}.json"
