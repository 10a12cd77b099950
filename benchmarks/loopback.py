"""Importing this keeps torch's stores on loopback, where they would listen on every interface. Run, it is torchrun."""

import socket
from importlib import import_module

from torch.distributed import TCPStore


def store_on_loopback(host_name, port, world_size=None, is_master=False, *args, **kwargs):
    if is_master:
        kwargs["master_listen_fd"] = socket.create_server(("127.0.0.1", port)).detach()
    return TCPStore(host_name, port, world_size, is_master, *args, **kwargs)


for module in ("rendezvous", "elastic.rendezvous.static_tcp_rendezvous"):
    import_module(f"torch.distributed.{module}").TCPStore = store_on_loopback

if __name__ == "__main__":
    import_module("torch.distributed.run").main()
