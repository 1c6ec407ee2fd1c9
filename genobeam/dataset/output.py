"""An output folder, from a run's first write to its commit.

Unfinished work lives in `.genobeam/` inside it:

    claim.json   whose work this is, and which names it may write
    receipts/    one for each shard that was written whole
    next/        files that wait for the commit; shards too, while an old dataset stands
    swap.json    exists from the moment the commit is decided until it is complete
"""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

import pydantic
from pydantic import BaseModel

from genobeam import storage
from genobeam.dataset import layout
from genobeam.dataset.manifest import FileInfo, Identity, Manifest, ShardInfo, read_manifest
from genobeam.errors import InputError, ValidationError, some

M = TypeVar("M", bound=BaseModel)

LOCKS = "lock"
_CLAIM, _SWAP = "claim.json", "swap.json"


class _Claim(BaseModel):
    identity: Identity
    plan: str
    files: list[str]
    replacing: bool


class _Swap(BaseModel):
    remove: list[str]
    move: list[str]


@dataclass(frozen=True)
class Output:
    folder: str

    def path(self, *names: str) -> str:
        return storage.join(self.folder, *names)

    def work(self, *names: str) -> str:
        return self.path(layout.WORK, *names)

    @property
    def drafts(self) -> str:
        return self.work("drafts")

    def waiting(self, name: str) -> str:
        return self.work("next", name)

    def put(self, path: str, pieces: Iterable[bytes]) -> tuple[int, str]:
        """Publishes a file, and returns its size and SHA-256."""
        digest, size = hashlib.sha256(), 0
        with storage.publish(path, self.drafts) as file:
            for piece in pieces:
                file.write(piece)
                digest.update(piece)
                size += len(piece)
        return size, digest.hexdigest()

    def stage(self, name: str, pieces: Iterable[bytes]) -> FileInfo:
        """Writes a file that is to appear at the commit."""
        size, sha256 = self.put(self.waiting(name), pieces)
        return FileInfo(file=name, size=size, sha256=sha256)

    def claim(self, identity: Identity, plan: str, names: set[str], overwrite: bool) -> bool:
        """Takes the folder for a run, keeping an earlier run's work if it had the same plan.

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
        claimed = set(earlier.files) if earlier and not earlier.replacing else set()
        owned = old.file_names() if old else claimed
        self._refuse_foreign_files(names, owned)
        for role, info in identity.inputs.items():
            if info.path.removeprefix(self.path("")) in owned:
                raise InputError(
                    f"The input {role}, {info.path}, would be replaced. Copy it first."
                )
        replacing = old is not None
        if not (earlier and (earlier.plan, earlier.replacing) == (plan, replacing)):
            for name in () if replacing else claimed:
                storage.remove(self.path(name))
            self.clear_work()
        storage.remove_tree(self.drafts)
        claim = _Claim(identity=identity, plan=plan, files=sorted(names), replacing=replacing)
        self._write(_CLAIM, claim)
        return replacing

    def receipts(self) -> set[str]:
        """The shards that have a receipt."""
        names = storage.listing(self.work("receipts"))
        return {f"{layout.SHARDS}/{name.removesuffix('.json')}" for name in names}

    def receipt(self, shard_file: str) -> ShardInfo | None:
        return self._read(_receipt_name(shard_file), ShardInfo)

    def write_receipt(self, shard: ShardInfo) -> None:
        self._write(_receipt_name(shard.file), shard)

    def revoke_receipt(self, shard_file: str) -> None:
        storage.remove(self.work(_receipt_name(shard_file)))

    def commit(self, manifest: Manifest, waiting: list[str]) -> None:
        """Swaps the waiting files in, with statistics.json and then the manifest last."""
        self.stage(layout.MANIFEST, [manifest.dump()])
        old = read_manifest(self.folder)
        marks = [layout.MANIFEST, layout.STATISTICS]
        kept = manifest.file_names() - {layout.REPORT}
        stale = sorted(old.file_names() - kept) if old else []
        moves = [name for name in waiting if name not in marks] + marks[::-1]
        self._write(_SWAP, _Swap(remove=marks + stale, move=moves))
        self.finish_swap()

    def finish_swap(self) -> bool:
        """Completes a commit, from wherever it stopped. Returns whether there was one."""
        if (swap := self._read(_SWAP, _Swap)) is None:
            return False
        waiting = [name for name in swap.move if storage.exists(self.waiting(name))]
        for name in swap.remove:
            if name in waiting or name not in swap.move:
                storage.remove(self.path(name))
        for name in swap.move:
            if name in waiting:
                storage.move(self.waiting(name), self.path(name))
            elif not storage.exists(self.path(name)):
                storage.remove(self.work(_SWAP))
                raise ValidationError(f"{self.waiting(name)} has been removed. Build again.")
        self.clear_work()
        return True

    def clear_work(self) -> None:
        """Removes all unfinished work but the lock."""
        for name in sorted(storage.listing(self.work()), key=lambda name: name == _SWAP):
            if name != LOCKS:
                storage.remove_tree(self.work(name))

    def _refuse_foreign_files(self, names: set[str], owned: set[str]) -> None:
        shards = {f"{layout.SHARDS}/{name}" for name in storage.listing(self.path(layout.SHARDS))}
        in_the_way = set(storage.listing(self.folder)) & names
        in_the_way |= {name for name in shards if name.endswith(".tfr")}
        if foreign := sorted(in_the_way - owned):
            raise InputError(
                f"{self.folder} holds files that genobeam did not write, and will not replace: "
                f"{some(foreign)}. Move them, or choose another --out."
            )

    def _read(self, name: str, model: type[M]) -> M | None:
        try:
            return model.model_validate_json(storage.read(self.work(name)))
        except (FileNotFoundError, NotADirectoryError, pydantic.ValidationError):
            return None

    def _write(self, name: str, content: BaseModel) -> None:
        storage.write(self.work(name), content.model_dump_json().encode(), self.drafts)


def sha256_of(path: str) -> str:
    digest = hashlib.sha256()
    with storage.open_read(path) as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def damage(path: str, info: FileInfo, thorough: bool = True) -> str | None:
    """How a file differs from what was written, if it does."""
    found = storage.stat(path)
    if found is None:
        return "is missing"
    if found.size != info.size:
        return f"has {found.size:,} bytes, not {info.size:,}" if found.size else "is empty"
    if thorough and info.sha256 is not None and sha256_of(path) != info.sha256:
        return "fails its checksum"
    return None


def _receipt_name(shard_file: str) -> str:
    return f"receipts/{shard_file.rpartition('/')[2]}.json"
