# Builds and caches what a lab guest boots: a Debian kernel, its modules and an initramfs.
# shellcheck shell=bash
#
# The caller holds the lab's lock. Each item is made in $scratch and renamed into the cache, so
# an interrupted build leaves nothing half made.

: "${top:?}" "${cache:?}" "${scratch:?}"

# What lab-init loads, in this order. Other modules load on demand from the cached tree.
boot_modules=(virtio_pci 9pnet_virtio 9p overlay virtio_net dummy
	crc32_generic ib_uverbs rdma_ucm rdma_rxe)

# try_download PACKAGE DIRECTORY: unpacks a package, or the kernel that a metapackage stands for.
try_download() {
	local package=$1 directory=$2

	if [[ $package == linux-image-* ]]; then
		package=$(apt-cache depends "$package" | awk '$1 ~ /Depends/ && /linux-image/ { print $2; exit }')
		[[ -n $package ]] || { echo "apt does not know $1" && return 1; }
	fi
	env -C "$scratch" apt-get -q download "$package" &&
		dpkg-deb -x "$scratch/$package"_*.deb "$directory" &&
		rm "$scratch/$package"_*.deb
}

# Packages are unpacked and not installed: a kernel would alter the host's boot loader, and
# busybox-static would displace its busybox.
download() {
	command -v apt-get >/dev/null || die "the lab takes its kernel from Debian 12, and there is no apt here"
	say "downloading $1 into $cache"
	LC_ALL=C try_download "$@" &>/dev/null && return 0
	say "updating the package lists and trying again"
	apt_get update || say "the package lists could not be updated"
	LC_ALL=C quietly try_download "$@" ||
		die "could not download $1; apt needs Debian 12's main and security archives"
}

# number_at FILE OFFSET BYTES
number_at() {
	od -An -t "u$3" -j "$2" -N "$3" "$1"
}

# Prints the ELF kernel inside a bzImage. QEMU boots that directly, which saves the seconds that
# an emulated CPU takes to decompress it. The offsets are those of the x86 boot protocol.
extract_vmlinux() {
	local image=$1 start length decompress=xz

	start=$((($(number_at "$image" $((0x1f1)) 1) + 1) * 512 + $(number_at "$image" $((0x248)) 4)))
	length=$(($(number_at "$image" $((0x24c)) 4) - 4))
	(($(number_at "$image" "$start" 1) == 0xfd)) || decompress=zstd
	dd if="$image" iflag=skip_bytes,count_bytes skip="$start" count="$length" bs=1M status=none |
		"$decompress" -dc
}

# cache_kernel SERIES DIRECTORY
cache_kernel() {
	local package=linux-image-$1-amd64 tree=$scratch/package out=$scratch/kernel release

	[[ $1 != 6.1 ]] || package=linux-image-amd64
	download "$package" "$tree"
	release=$(basename "$tree"/boot/vmlinuz-*)
	release=${release#vmlinuz-}
	[[ $release == "$1".* ]] || die "$package is Linux $release here, not $1; the lab needs Debian 12"
	[[ -d $tree/lib/modules ]] || mv "$tree/usr/lib" "$tree/lib"

	mkdir "$out"
	mv "$tree/lib" "$out/lib"
	extract_vmlinux "$tree/boot/vmlinuz-$release" >"$out/vmlinux"
	quietly depmod -b "$out" "$release"
	echo "$release" >"$out/release"
	rm -r "$tree"
	mv "$out" "$2"
}

cache_busybox() {
	download busybox-static "$scratch/busybox"
	mv "$(find "$scratch/busybox" -type f -path '*/bin/busybox')" "$cache/busybox"
}

# cache_initramfs KERNEL_DIRECTORY FILE
cache_initramfs() {
	local root=$scratch/initramfs module name

	mkdir -p "$root"/{bin,dev,proc,sys,modules}
	cp "$cache/busybox" "$root/bin/busybox"
	ln -s busybox "$root/bin/sh"
	install -m 755 "$top/scripts/lib/lab-init" "$root/init"
	modprobe -C /dev/null -d "$1" -S "$(<"$1/release")" --show-depends -a "${boot_modules[@]}" |
		sed -n 's/^insmod \(.*[^ ]\) *$/\1/p' | awk '!seen[$0]++' >"$scratch/modules"
	while read -r module; do
		name=$(basename "$module" .xz)
		xz -dcf "$module" >"$root/modules/$name"
		echo "$name" >>"$root/modules/order"
	done <"$scratch/modules"
	(cd "$root" && find . | cpio --quiet -o -H newc -R 0:0) >"$scratch/initramfs.cpio"
	mv "$scratch/initramfs.cpio" "$2"
}

# prepare_image SERIES: sets kernel_dir and initramfs, making whatever the cache lacks.
prepare_image() {
	local recipe

	kernel_dir=$cache/linux-$1
	recipe=$(cat "$top"/scripts/lib/{lab-init,lab-image.sh} | cksum)
	initramfs=$kernel_dir/initramfs-${recipe%% *}

	[[ -d $kernel_dir ]] || cache_kernel "$1" "$kernel_dir"
	[[ -f $cache/busybox ]] || cache_busybox
	if [[ ! -f $initramfs ]]; then
		rm -f "$kernel_dir"/initramfs-*
		cache_initramfs "$kernel_dir" "$initramfs"
	fi
}

# prepare_siw SERIES: Debian does not build Soft-iWARP, so this builds it from the kernel's source.
prepare_siw() {
	local release package tree=$scratch/siw headers module=drivers/infiniband/sw/siw

	release=$(<"$kernel_dir/release")
	[[ ! -f $kernel_dir/lib/modules/$release/extra/siw.ko ]] || return 0
	need_packages_for siw
	apt-cache show "linux-headers-$release" &>/dev/null || apt_get update
	for package in "linux-source-$1" "linux-headers-$release" $(apt-cache depends "linux-headers-$release" |
		awk '$1 ~ /Depends/ && $2 ~ /^linux-(headers|kbuild)/ { print $2 }'); do
		download "$package" "$tree"
	done
	say "building Soft-iWARP"
	xz -dc -T0 "$tree/usr/src/linux-source-$1.tar.xz" | tar -x -C "$tree" "linux-source-$1/$module"
	headers=$tree/usr/src/linux-headers-$release
	sed -i "s|/usr/src|$tree&|" "$headers/Makefile"
	quietly env -u MAKEFLAGS make -j "$(nproc)" -C "$headers" M="$tree/linux-source-$1/$module" \
		CONFIG_RDMA_SIW=m CONFIG_DEBUG_INFO_BTF_MODULES= modules || die "could not build Soft-iWARP"
	strip --strip-debug "$tree/linux-source-$1/$module/siw.ko"
	mkdir -p "$kernel_dir/lib/modules/$release/extra"
	mv "$tree/linux-source-$1/$module/siw.ko" "$kernel_dir/lib/modules/$release/extra"
	quietly depmod -b "$kernel_dir" "$release"
	rm -r "$tree"
}
