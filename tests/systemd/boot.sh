#!/bin/bash
# Is a lab guest's process 1: lays the unpacked packages over the guest's files, and becomes systemd.
set -eu

if (($$ != 1)); then
	echo "boot.sh runs only as a guest's first process; see tests/systemd.sh" >&2
	exit 2
fi
unpacked=$1

mkdir -p /run/usr/{upper,work,modules}
# The lab has mounted the kernel's modules under /usr, where the overlay would hide them.
mount --rbind /usr/lib/modules /run/usr/modules
mount -t overlay -o "lowerdir=$unpacked/usr:/usr,upperdir=/run/usr/upper,workdir=/run/usr/work" usr /usr
mount --rbind /run/usr/modules /usr/lib/modules
# The guest sees the host's files, and must take none of the host's services or settings.
for directory in /etc/{systemd,redis,nginx,haproxy,postgresql,postgresql-common} /usr/local \
	/usr/lib/systemd/{system-generators,system/{sysinit,basic,sockets,timers,local-fs}.target.wants} \
	/var/{log,www} /var/lib/{redis,nginx,haproxy,postgresql}; do
	mkdir -p "$directory"
	mount -t tmpfs -o mode=755 empty "$directory"
done
rm -f /etc/{fstab,sidelane.conf} /.dockerenv /usr/lib/*/libsidelane*
cp -a "$unpacked"/{etc,var} /
exec env -i /usr/lib/systemd/systemd --unit=basic.target
