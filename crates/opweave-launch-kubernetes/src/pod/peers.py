# With a FILE, gives it to whoever connects. With "" and HOSTs, prints what each of those gives.
import contextlib
import socket
import sys

PORT = 29498
if sys.argv[1]:
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    server = socket.create_server(("", PORT), family=family, backlog=1024, dualstack_ipv6=both)
    while True:
        with contextlib.suppress(OSError), server.accept()[0] as link, open(sys.argv[1]) as file:
            link.sendall(file.read().encode())
for host in sys.argv[2:]:
    with contextlib.suppress(OSError), socket.create_connection((host, PORT), 2) as link:
        sys.stdout.buffer.write(link.makefile("rb").read(1 << 20))
