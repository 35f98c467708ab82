"""Replays file operations on a model of a disk that keeps only what POSIX promises.

A file's bytes are safe once the file is synced, and a name once its folder is. Until then each write and each
change of a name may survive or not, whatever happens to the others. A failed sync loses a file's writes.
"""

import errno
import posixpath

from tests.reliability.victim import Op


class File:
    def __init__(self, data=b""):
        self.safe = data
        self.pending = []  # (offset, bytes)

    def after(self, writes):
        data = bytearray(self.safe)
        for offset, part in writes:
            data += bytes(max(offset - len(data), 0))
            data[offset : offset + len(part)] = part
        return bytes(data)


class Folder:
    def __init__(self):
        self.safe = {}
        self.pending = []  # (name, the file or folder, or None for a removal)

    def after(self, changes):
        return {name: node for name, node in (self.safe | dict(changes)).items() if node is not None}


class Disk:
    def __init__(self, image):
        self._root = Folder()
        self._folders = [self._root]
        for path, data in sorted(image.items()):
            self._name(path, self._new_folder() if data is None else File(data))
            self._sync(self._find(posixpath.dirname(path)))

    def apply(self, event):
        """Returns whether the event changed anything."""
        op, path = event.op, event.path
        if op == Op.SYNC and event.error not in (0, errno.EINTR) and isinstance(self._find(path), File):
            self._find(path).pending.clear()
        elif event.error or op > Op.SYNC:
            return False
        elif op == Op.CREATE:
            assert self._find(path) is None, f"{path} was changed in place"
            self._name(path, File())
        elif op == Op.MKDIR:
            self._name(path, self._new_folder())
        elif op == Op.WRITE:
            self._find(path).pending.append((event.offset, event.data))
        elif op == Op.SYNC:
            self._sync(self._find(path))
        elif op in (Op.LINK, Op.RENAME):
            self._name(path, self._find(event.data.decode()))
            if op == Op.RENAME:
                self._name(event.data.decode(), None)
        else:
            self._name(path, None)
        return True

    def intact(self):
        """The contents if nothing is lost."""
        return self._image(lambda change: True, lambda writes: writes)

    def synced(self):
        """The contents if all that can be lost is."""
        return self._image(lambda change: False, lambda writes: [])

    def after_power_loss(self, random, tries):
        """Contents that a loss of power could leave now: the extremes, then `tries` at random."""
        yield self.synced()
        yield self._image(lambda change: True, lambda writes: [])
        for folder in self._folders:
            for one in folder.pending:
                yield self._image(lambda change, one=one: change is one, lambda writes: [])
                yield self._image(lambda change, one=one: change is not one, lambda writes: writes)

        def torn(writes):
            for offset, part in writes:
                cut = random.randrange(len(part) + 1)
                yield offset, random.choice([part, part[:cut], bytes(cut) + part[cut:], b""])

        for _ in range(tries):
            yield self._image(lambda change: random.random() < 0.8, torn)

    def _image(self, keeps, surviving):
        image, folders = {}, [("", self._root)]
        for prefix, folder in folders:
            for name, node in folder.after(filter(keeps, folder.pending)).items():
                if isinstance(node, Folder):
                    image[prefix + name] = None
                    folders.append((f"{prefix}{name}/", node))
                else:
                    image[prefix + name] = node.after(surviving(node.pending)) if node.pending else node.safe
        return image

    def _new_folder(self):
        self._folders.append(Folder())
        return self._folders[-1]

    def _find(self, path):
        node = self._root
        for name in filter(None, path.split("/")):
            node = node.after(node.pending).get(name)
        return node

    def _name(self, path, node):
        folder, name = posixpath.split(path)
        self._find(folder).pending.append((name, node))

    def _sync(self, node):
        node.safe, node.pending = node.after(node.pending), []


def replay(image, events):
    disk = Disk(image)
    for event in events:
        disk.apply(event)
    return disk
