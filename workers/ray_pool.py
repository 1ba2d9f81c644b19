"""The process that a Ray actor keeps: a pool that ignores `scale`, since its launcher obeys it."""

import logging
import os
import signal
import sys
import threading

from dataloader.errors import Error
from dataloader.transport import messages as m
from dataloader.transport.address import Address
from dataloader.workers import system
from dataloader.workers.pool import Pool
from dataloader.workers.ray import MAX_REASON


class FixedPool(Pool):
    def _obey(self, message: m.ToPeer) -> None:
        if not isinstance(message, m.Scale):
            super()._obey(message)


def main() -> None:
    """An actor's pool. It dies when the actor's end of the lifeline closes."""
    text, name, size, key, lifeline = sys.argv[1:]

    def watch() -> None:
        os.read(int(lifeline), 1)
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
    logging.basicConfig(format="dataloader: %(message)s")
    system.name_process("pool")
    system.allow_many_files()
    try:
        address = Address.parse(text, f"/dev/fd/{key}")
        os.close(int(key))
        pool = FixedPool(address, int(size), name)
        system.handle((signal.SIGINT, signal.SIGTERM), pool.stop)
        pool.run()
    except Error as error:
        os.write(int(lifeline), str(error).encode(errors="replace")[:MAX_REASON])
        sys.exit(1)


if __name__ == "__main__":
    main()
