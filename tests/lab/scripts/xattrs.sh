# The long value does not fit inline over RDMA, in a call or in a reply.
touch tagged
mkdir directory
long=$(printf '%03901d' 7)
setfattr -n user.long -v "x$long" directory
setfattr -n user.kept -v old tagged
setfattr -n user.kept -v new tagged
setfattr -n user.empty tagged
setfattr -n user.removed -v x tagged
setfattr -x user.removed tagged
if getfattr -n user.removed tagged; then false; fi
