"""Both engines open a torch store, which listens on every interface whatever address it is given."""

import socket

from wrapt import when_imported


@when_imported("torch.distributed.rendezvous")
def _listen_on_loopback(module):
    stock = module.TCPStore

    def store(*, host_name, port, is_master, **options):
        if is_master:
            options["master_listen_fd"] = socket.create_server(("127.0.0.1", port)).detach()
        return stock(host_name="127.0.0.1", port=port, is_master=is_master, **options)

    module.TCPStore = store
