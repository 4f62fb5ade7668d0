//! Loads the two libraries, on first use and for good.

use std::error::Error as _;
use std::ffi::{c_int, c_uint, c_void};
use std::io;
use std::sync::OnceLock;

use libc::sockaddr;

use super::abi::*;
use crate::device::Unavailable;

/// The functions of both libraries.
pub(super) struct Library {
    pub(super) verbs: Verbs,
    pub(super) cm: Cm,
    hides_pages_from_children: bool,
}

impl Library {
    pub(super) fn load() -> Result<&'static Self, Unavailable> {
        static LIBRARY: OnceLock<Result<Library, Unavailable>> = OnceLock::new();
        let library = LIBRARY.get_or_init(|| {
            let verbs = Verbs::load()?;
            Ok(Self {
                hides_pages_from_children: verbs.prepare_for_fork(),
                verbs,
                cm: Cm::load()?,
            })
        });
        library.as_ref().map_err(Unavailable::clone)
    }
}

/// Whether a forked child lacks every page that is registered with a device. Such a page must then
/// hold nothing but the registered bytes.
pub(in crate::verbs) fn hides_pages_from_children() -> bool {
    Library::load().is_ok_and(|library| library.hides_pages_from_children)
}

impl Verbs {
    /// Calls `ibv_fork_init`, unless the kernel copies pinned pages at a fork. Returns whether it
    /// took effect.
    ///
    /// On an older kernel, the parent's first write after a fork moves it to a copy of the page,
    /// while the device goes on using the original. `ibv_fork_init` prevents that, by having every
    /// registration mark its pages `MADV_DONTFORK`.
    fn prepare_for_fork(&self) -> bool {
        type Status = unsafe extern "C" fn() -> c_uint;
        const IBV_FORK_UNNEEDED: c_uint = 2;
        // SAFETY: the types are those of the headers, and neither function has preconditions.
        let error = unsafe {
            // rdma-core before 35 cannot tell.
            let status = self.library.get::<Status>(b"ibv_is_fork_initialized");
            if status.is_ok_and(|status| status() == IBV_FORK_UNNEEDED) {
                return false;
            }
            (self.ibv_fork_init)()
        };
        if error != 0 {
            let error = io::Error::from_raw_os_error(error);
            tracing::warn!("a fork may corrupt RDMA transfers, as ibv_fork_init failed: {error}");
        }
        error == 0
    }
}

/// Declares a table of one library's functions.
macro_rules! functions {
    ($table:ident in $file:literal { $(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)+ }) => {
        pub(super) struct $table {
            $(pub(super) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)+
            #[allow(dead_code, reason = "it keeps the functions loaded")]
            library: libloading::Library,
        }

        impl $table {
            fn load() -> Result<Self, Unavailable> {
                let missing = |error: libloading::Error| {
                    // The error's source has the text of `dlerror`.
                    tracing::debug!("{}", error.source().unwrap_or(&error));
                    Unavailable::NoLibrary { name: $file }
                };
                // SAFETY: rdma-core's initialisers may run at any time, on any thread. The types
                // are those of its headers, and the library stays loaded while the table lives.
                unsafe {
                    let library = libloading::Library::new($file).map_err(missing)?;
                    Ok(Self {
                        $($name: *library.get(stringify!($name)).map_err(missing)?,)+
                        library,
                    })
                }
            }
        }
    };
}

functions!(Verbs in "libibverbs.so.1" {
    fn ibv_fork_init() -> c_int;
    fn ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    fn ibv_free_device_list(*mut *mut ibv_device);
    fn ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    fn ibv_close_device(*mut ibv_context) -> c_int;
    fn ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    fn ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    fn ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    fn ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    fn ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_uint) -> *mut ibv_mr;
    fn ibv_dereg_mr(*mut ibv_mr) -> c_int;
    fn ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    fn ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    fn ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    fn ibv_destroy_cq(*mut ibv_cq) -> c_int;
    fn ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    fn ibv_ack_cq_events(*mut ibv_cq, c_uint);
    fn ibv_destroy_qp(*mut ibv_qp) -> c_int;
});

functions!(Cm in "librdmacm.so.1" {
    fn rdma_get_devices(*mut c_int) -> *mut *mut ibv_context;
    fn rdma_free_devices(*mut *mut ibv_context);
    fn rdma_create_event_channel() -> *mut rdma_event_channel;
    fn rdma_destroy_event_channel(*mut rdma_event_channel);
    fn rdma_get_cm_event(*mut rdma_event_channel, *mut *mut rdma_cm_event) -> c_int;
    fn rdma_ack_cm_event(*mut rdma_cm_event) -> c_int;
    fn rdma_create_id(*mut rdma_event_channel, *mut *mut rdma_cm_id, *mut c_void, c_uint) -> c_int;
    fn rdma_destroy_id(*mut rdma_cm_id) -> c_int;
    fn rdma_migrate_id(*mut rdma_cm_id, *mut rdma_event_channel) -> c_int;
    fn rdma_set_option(*mut rdma_cm_id, c_int, c_int, *mut c_void, usize) -> c_int;
    fn rdma_bind_addr(*mut rdma_cm_id, *const sockaddr) -> c_int;
    fn rdma_listen(*mut rdma_cm_id, c_int) -> c_int;
    fn rdma_resolve_addr(*mut rdma_cm_id, *const sockaddr, *const sockaddr, c_int) -> c_int;
    fn rdma_resolve_route(*mut rdma_cm_id, c_int) -> c_int;
    fn rdma_create_qp(*mut rdma_cm_id, *mut ibv_pd, *mut ibv_qp_init_attr) -> c_int;
    fn rdma_connect(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
    fn rdma_accept(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
    fn rdma_reject(*mut rdma_cm_id, *const c_void, u8) -> c_int;
    fn rdma_disconnect(*mut rdma_cm_id) -> c_int;
});
