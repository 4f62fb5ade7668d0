# Starts a new trace of the segments that nfsd decodes.
cd /sys/kernel
mountpoint -q tracing || mount -t tracefs tracefs tracing
: >tracing/trace
echo 1 | tee tracing/events/rpcrdma/svcrdma_decode_{r,w}seg/enable
