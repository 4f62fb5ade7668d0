# Stops the guest's nfsd and starts it again. It forgets all but the names of its clients.
rpc.nfsd 0
rpc.nfsd --grace-time 10 --rdma=20049 4
