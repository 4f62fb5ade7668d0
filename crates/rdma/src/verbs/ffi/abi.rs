//! The structures and constants of `<infiniband/verbs.h>` and `<rdma/rdma_cma.h>` that we use.
//!
//! A field is named as in C, or says after `=` which member it is. One that begins with `_` stands
//! for all the bytes up to the next field. A test checks each against the headers.

#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_int, c_uint, c_void};

/// Declares C structures, each of which may be all zeros.
macro_rules! structures {
    ($(struct $name:ident { $($field:ident $(= $member:literal)?: $type:ty,)+ })+) => {
        $(
            #[repr(C)]
            pub(super) struct $name { $(pub(super) $field: $type,)+ }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: the fields are integers, raw pointers and optional functions.
                    unsafe { std::mem::zeroed() }
                }
            }
        )+

        #[cfg(test)]
        pub(super) const STRUCTURES: &[super::tests::Structure] = &[$(
            super::tests::Structure {
                name: stringify!($name),
                size: size_of::<$name>(),
                fields: &[$(super::tests::Field {
                    names: &[stringify!($field), $($member)?],
                    offset: std::mem::offset_of!($name, $field),
                    size: size_of::<$type>(),
                }),+],
            }
        ),+];
    };
}

macro_rules! constants {
    ($($type:ty { $($name:ident = $value:expr,)+ })+) => {
        $($(pub(super) const $name: $type = $value;)+)+

        #[cfg(test)]
        pub(super) const CONSTANTS: &[(&str, i64)] = &[$($((stringify!($name), $name as i64),)+)+];
    };
}

// We never look inside these.
pub(super) enum ibv_pd {}
pub(super) enum ibv_cq {}
pub(super) enum ibv_qp {}

pub(super) type AllocMw = unsafe extern "C" fn(*mut ibv_pd, c_uint) -> *mut ibv_mw;
pub(super) type DeallocMw = unsafe extern "C" fn(*mut ibv_mw) -> c_int;
pub(super) type PollCq = unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int;
pub(super) type ReqNotifyCq = unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int;
pub(super) type Post<Wr> = unsafe extern "C" fn(*mut ibv_qp, *mut Wr, *mut *mut Wr) -> c_int;

structures! {
    struct ibv_device {
        _ops: [usize; 2],
        node_type: c_int,
        transport_type: c_int,
        name: [c_char; 64],
        _paths = "dev_name": [c_char; 576],
    }

    // The calls of the data path are inline functions in C, which jump through this table.
    struct ibv_context_ops {
        _compat_query_device: [usize; 7],
        alloc_mw: Option<AllocMw>,
        _bind_mw = "bind_mw": usize,
        dealloc_mw: Option<DeallocMw>,
        _compat_create_cq: usize,
        poll_cq: Option<PollCq>,
        req_notify_cq: Option<ReqNotifyCq>,
        _compat_cq_event: [usize; 12],
        post_send: Option<Post<ibv_send_wr>>,
        post_recv: Option<Post<ibv_recv_wr>>,
        _compat_create_ah: [usize; 5],
    }

    struct ibv_context {
        device: *mut ibv_device,
        ops: ibv_context_ops,
        cmd_fd: c_int,
        async_fd: c_int,
        num_comp_vectors: c_int,
        mutex: libc::pthread_mutex_t,
        abi_compat: *mut c_void,
    }

    struct ibv_device_attr {
        _identity = "fw_ver": [u64; 10],
        _max_mr_size = "max_mr_size": u64,
        _vendor = "page_size_cap": [u32; 6],
        max_qp_wr: c_int,
        device_cap_flags: c_uint,
        _max_sge = "max_sge": [c_int; 3],
        max_cqe: c_int,
        _max_mr = "max_mr": [c_int; 2],
        max_qp_rd_atom: c_int,
        _max_ee_rd_atom = "max_ee_rd_atom": [c_int; 2],
        max_qp_init_rd_atom: c_int,
        _max_ee_init_rd_atom = "max_ee_init_rd_atom": [c_int; 4],
        max_mw: c_int,
        _max_raw_ipv6_qp = "max_raw_ipv6_qp": [c_int; 11],
        _max_pkeys = "max_pkeys": [u8; 3],
        phys_port_cnt: u8,
    }

    struct ibv_port_attr {
        state: c_uint,
        max_mtu: c_uint,
        active_mtu: c_uint,
        _gid_tbl_len = "gid_tbl_len": [u32; 2],
        max_msg_sz: u32,
        _counters = "bad_pkey_cntr": [u8; 22],
        link_layer: u8,
        _flags = "flags": [u8; 3],
    }

    struct ibv_mr {
        context: *mut ibv_context,
        pd: *mut ibv_pd,
        addr: *mut c_void,
        length: usize,
        handle: u32,
        lkey: u32,
        rkey: u32,
    }

    struct ibv_mw {
        context: *mut ibv_context,
        pd: *mut ibv_pd,
        rkey: u32,
        handle: u32,
        kind = "type": c_uint,
    }

    struct ibv_comp_channel {
        context: *mut ibv_context,
        fd: c_int,
        refcnt: c_int,
    }

    struct ibv_qp_init_attr {
        qp_context: *mut c_void,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        srq: *mut c_void,
        max_send_wr = "cap.max_send_wr": u32,
        max_recv_wr = "cap.max_recv_wr": u32,
        max_send_sge = "cap.max_send_sge": u32,
        max_recv_sge = "cap.max_recv_sge": u32,
        max_inline_data = "cap.max_inline_data": u32,
        qp_type: c_uint,
        sq_sig_all: c_int,
    }

    struct ibv_sge {
        addr: u64,
        length: u32,
        lkey: u32,
    }

    struct ibv_send_wr {
        wr_id: u64,
        next: *mut ibv_send_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
        opcode: c_uint,
        send_flags: c_uint,
        invalidate_rkey: u32,
        remote_addr = "wr.rdma.remote_addr": u64,
        rkey = "wr.rdma.rkey": u32,
        _atomic = "wr.atomic.swap": [u64; 3],
        bind_mw = "bind_mw.mw": *mut ibv_mw,
        bind_rkey = "bind_mw.rkey": u32,
        bind_mr = "bind_mw.bind_info.mr": *mut ibv_mr,
        bind_addr = "bind_mw.bind_info.addr": u64,
        bind_length = "bind_mw.bind_info.length": u64,
        bind_access = "bind_mw.bind_info.mw_access_flags": c_uint,
    }

    struct ibv_recv_wr {
        wr_id: u64,
        next: *mut ibv_recv_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
    }

    struct ibv_wc {
        wr_id: u64,
        status: c_uint,
        opcode: c_uint,
        vendor_err: u32,
        byte_len: u32,
        invalidated_rkey: u32,
        qp_num: u32,
        src_qp: u32,
        wc_flags: c_uint,
        _source = "pkey_index": [u8; 6],
    }

    struct ibv_sa_path_rec {
        dgid: [u8; 16],
        _rest = "sgid": [u64; 6],
    }

    struct rdma_event_channel {
        fd: c_int,
    }

    struct rdma_route {
        src_addr = "addr.src_storage": libc::sockaddr_storage,
        dst_addr = "addr.dst_storage": libc::sockaddr_storage,
        _gids = "addr.addr": [u64; 5],
        path_rec: *mut ibv_sa_path_rec,
        num_paths: c_int,
    }

    struct rdma_cm_id {
        verbs: *mut ibv_context,
        channel: *mut rdma_event_channel,
        context: *mut c_void,
        qp: *mut ibv_qp,
        route: rdma_route,
        ps: c_uint,
        port_num: u8,
        _rest = "event": [usize; 8],
    }

    struct rdma_conn_param {
        private_data: *const c_void,
        private_data_len: u8,
        responder_resources: u8,
        initiator_depth: u8,
        flow_control: u8,
        retry_count: u8,
        rnr_retry_count: u8,
        srq: u8,
        qp_num: u32,
    }

    struct rdma_cm_event {
        id: *mut rdma_cm_id,
        listen_id: *mut rdma_cm_id,
        event: c_uint,
        status: c_int,
        conn = "param.conn": rdma_conn_param,
        _ud = "param.ud.ah_attr.grh.dgid.raw[8]": [u64; 4],
    }
}

constants! {
    c_int {
        IBV_TRANSPORT_IB = 0,
        IBV_TRANSPORT_IWARP = 1,

        RDMA_OPTION_ID = 0,
        RDMA_OPTION_ID_AFONLY = 2,
    }
    u8 {
        IBV_LINK_LAYER_ETHERNET = 2,
    }
    c_uint {
        IBV_DEVICE_MEM_MGT_EXTENSIONS = 1 << 21,
        IBV_DEVICE_MEM_WINDOW_TYPE_2B = 1 << 24,

        IBV_PORT_INIT = 2,
        IBV_PORT_ARMED = 3,
        IBV_PORT_ACTIVE = 4,
        IBV_PORT_ACTIVE_DEFER = 5,
        IBV_MTU_256 = 1,
        IBV_MTU_4096 = 5,

        IBV_ACCESS_LOCAL_WRITE = 1,
        IBV_ACCESS_REMOTE_WRITE = 1 << 1,
        IBV_ACCESS_REMOTE_READ = 1 << 2,
        IBV_ACCESS_MW_BIND = 1 << 4,
        IBV_MW_TYPE_2 = 2,
        IBV_QPT_RC = 2,

        IBV_WR_RDMA_WRITE = 0,
        IBV_WR_SEND = 2,
        IBV_WR_RDMA_READ = 4,
        IBV_WR_LOCAL_INV = 7,
        IBV_WR_BIND_MW = 8,
        IBV_WR_SEND_WITH_INV = 9,
        IBV_SEND_SIGNALED = 1 << 1,
        IBV_SEND_INLINE = 1 << 3,

        IBV_WC_IP_CSUM_OK = 1 << 2,
        IBV_WC_WITH_INV = 1 << 3,
        IBV_WC_SUCCESS = 0,
        IBV_WC_LOC_LEN_ERR = 1,
        IBV_WC_WR_FLUSH_ERR = 5,
        IBV_WC_BAD_RESP_ERR = 7,
        IBV_WC_LOC_ACCESS_ERR = 8,
        IBV_WC_REM_INV_REQ_ERR = 9,
        IBV_WC_REM_ACCESS_ERR = 10,
        IBV_WC_REM_OP_ERR = 11,
        IBV_WC_RETRY_EXC_ERR = 12,
        IBV_WC_RNR_RETRY_EXC_ERR = 13,

        RDMA_PS_TCP = 0x0106,
        RDMA_CM_EVENT_ADDR_RESOLVED = 0,
        RDMA_CM_EVENT_ADDR_ERROR = 1,
        RDMA_CM_EVENT_ROUTE_RESOLVED = 2,
        RDMA_CM_EVENT_ROUTE_ERROR = 3,
        RDMA_CM_EVENT_CONNECT_REQUEST = 4,
        RDMA_CM_EVENT_CONNECT_ERROR = 6,
        RDMA_CM_EVENT_UNREACHABLE = 7,
        RDMA_CM_EVENT_REJECTED = 8,
        RDMA_CM_EVENT_ESTABLISHED = 9,
        RDMA_CM_EVENT_DISCONNECTED = 10,
        RDMA_CM_EVENT_DEVICE_REMOVAL = 11,
        RDMA_CM_EVENT_ADDR_CHANGE = 14,
    }
}
