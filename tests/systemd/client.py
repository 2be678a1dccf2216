"""Asks a server for one value over and over on one connection, and checks each reply.

Usage: client.py UNIT ADDRESS PORT VALUE_FILE. It ends with status 0 once its standard input is closed.
"""
import select
import socket
import struct
import sys

unit, address, port, value_file = sys.argv[1:]
with open(value_file, "rb") as file:
    value = file.read()
connection = socket.create_connection((address, int(port)), timeout=60)
replies = connection.makefile("rb")


def expect(wanted):
    if replies.read(len(wanted)) != wanted:
        sys.exit(f"{unit} sent a wrong reply")


def redis():
    connection.sendall(b"*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$%d\r\n%s\r\n" % (len(value), value))
    expect(b"+OK\r\n")
    while True:
        connection.sendall(b"GET k\r\n")
        yield expect(b"$%d\r\n%s\r\n" % (len(value), value))


def memcached():
    connection.sendall(b"set k 0 0 %d\r\n%s\r\n" % (len(value), value))
    expect(b"STORED\r\n")
    while True:
        connection.sendall(b"get k\r\n")
        yield expect(b"VALUE k 0 %d\r\n%s\r\nEND\r\n" % (len(value), value))


def http():
    while True:
        connection.sendall(b"GET /value HTTP/1.1\r\nHost: lab\r\n\r\n")
        expect(b"HTTP/1.1 200 OK\r\n")
        while replies.readline().strip():
            pass
        yield expect(value)


def postgres_rows(kind, body):
    """Sends a message, and returns the rows that come before the server is ready for the next."""
    connection.sendall(kind + struct.pack("!I", len(body) + 4) + body)
    rows = []
    while kind != b"Z":
        kind, size = struct.unpack("!cI", replies.read(5))
        body = replies.read(size - 4)
        if kind == b"D":
            rows.append(body[6:])
    return rows


def postgres():
    postgres_rows(b"", b"\0\3\0\0user\0postgres\0\0")
    postgres_rows(b"Q", b"create temporary table t as select '%s' as v\0" % value)
    while True:
        if postgres_rows(b"Q", b"select v from t\0") != [value]:
            sys.exit(f"{unit} sent a wrong row")
        yield


protocols = {"redis-server": redis, "memcached": memcached, "postgresql@15-main": postgres}
for _ in protocols.get(unit, http)():
    # The pause keeps a whole test within the 1,000 requests that nginx allows a connection.
    if select.select([sys.stdin], [], [], 0.07)[0]:
        break
