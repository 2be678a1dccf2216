# The rows that time Sidelane against rdma-core's rsocket on Soft-iWARP.
# shellcheck shell=bash disable=SC2154 # bench/compare and rdma.sh set the variables.

section iwarp siw ibverbs-providers rdmacm-utils
row iwarp-round-trip '>=0.95' 'rstream, 64 B round trip' against rdma-core rstream 64 1 1500
row iwarp-stream '>=0.95' 'rstream, 64 B sends in a row' against rdma-core rstream 64 4000 1
row iwarp-bulk '>=0.95' 'rstream, 64 KiB sends' against rdma-core rstream 65536 150 1
row iwarp-place '>=0.95' 'riostream, 64 KiB writes' against rdma-core riostream 65536 150 1
row iwarp-place-small '>=0.95' 'riostream, 64 B round trip' against rdma-core riostream 64 1 1500
row iwarp-to-stock '>=0.95' "rstream, 64 KiB sends, with rdma-core's server" against rdma-core mixed client rstream 65536 150 1
row iwarp-from-stock '>=0.95' "rstream, 64 KiB sends, with rdma-core's client" against rdma-core mixed server rstream 65536 150 1
row iwarp-trip-to-stock '>=0.95' "rstream, 64 B round trip, with rdma-core's server" against rdma-core mixed client rstream 64 1 1500
row iwarp-trip-from-stock '>=0.95' "rstream, 64 B round trip, with rdma-core's client" against rdma-core mixed server rstream 64 1 1500
row iwarp-place-to-stock '>=0.95' "riostream, 64 KiB writes, with rdma-core's server" against rdma-core mixed client riostream 65536 150 1
row iwarp-place-from-stock '>=0.95' "riostream, 64 KiB writes, with rdma-core's client" against rdma-core mixed server riostream 65536 150 1

rdma_riostream() {
	program=riostream rdma_rstream "$@"
}

# rdma_mixed client|server PROGRAM ARGUMENT...: only that end changes its library.
rdma_mixed() {
	only_end=$1 "rdma_$2" "${@:3}"
}
