# Links a node to the main one, as the top of link.pl says.
import contextlib
import os
import select
import signal
import socket
import sys
import time

shell, port, others, seconds = map(int, sys.argv[1:5])
main, token = sys.argv[5], os.environ["OPWEAVE_JOB_TOKEN"].encode()
links: "list[socket.socket]" = []


def leave(number: int, _: object) -> None:
    link.send(b"%d" % max(number - 20, 0))
    if number < 20:
        link.recv(1)
    sys.exit()


if main:
    while not links:
        try:
            link = socket.create_connection((main, port), 5)
            links.append(link)
        except OSError:
            time.sleep(0.2)
    link.settimeout(None)
    link.send(token)
    if not link.recv(1):
        sys.exit(1)
    link.send(os.environ["PET_NODE_RANK"].encode())  # services
    print(link.makefile().readline() or sys.exit(1), flush=True)  # services
    for number in (14, 24, 25):
        signal.signal(number, leave)
else:
    signal.alarm(seconds)
    server = socket.socket()
    server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    server.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    server.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
    server.bind(("", port))
    server.listen(1024)
    socket.setdefaulttimeout(5)
    while len(links) < others:
        with contextlib.suppress(OSError):
            link = server.accept()[0]
            if link.recv(99) == token:
                links.append(link)
    server.close()
    for link in links:
        link.send(b"1")
    links.sort(key=lambda link: int(link.recv(9)))  # services
    services = links[int(sys.argv[6]) - 1 :]  # services
    hosts = " ".join(link.getpeername()[0] for link in services)  # services
    for link in links:  # services
        link.sendall(hosts.encode() + b"\n")  # services
    print(hosts, flush=True)  # services
pid = os.fork()
if pid:
    print(pid, main or link.getsockname()[0])
    sys.exit()
os.close(1)
if not main:  # services
    for link in services if os.fork() else links[: -len(services)]:  # services
        links.remove(link)  # services
        link.close()  # services
try:
    while links:
        for link in select.select(links, [], [])[0]:
            word = int(link.recv(1))
            if word:
                os.kill(shell, 20 + word)
                sys.exit()
            links.remove(link)
            link.close()
except (OSError, ValueError):
    os.kill(shell, 14)
