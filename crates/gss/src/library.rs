//! The C types and functions of the GSSAPI (RFC 2744), and loading them.

use std::error::Error as _;
use std::ffi::{c_char, c_int, c_void};
use std::marker::PhantomData;
use std::sync::OnceLock;
use std::{ptr, slice};

/// A name, a credential or a context. Null means none.
pub(crate) type Handle = *mut c_void;

/// A `gss_buffer_desc`.
#[repr(C)]
pub(crate) struct Buffer<'a> {
    len: usize,
    start: *const u8,
    lifetime: PhantomData<&'a [u8]>,
}

impl<'a> Buffer<'a> {
    pub(crate) const EMPTY: Self = Self {
        len: 0,
        start: ptr::null(),
        lifetime: PhantomData,
    };

    pub(crate) fn new(bytes: &'a [u8]) -> Self {
        Self {
            len: bytes.len(),
            start: bytes.as_ptr(),
            lifetime: PhantomData,
        }
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        if self.start.is_null() {
            return &[];
        }
        // SAFETY: the buffer borrows a slice, or the library has pointed it at `len` bytes.
        unsafe { slice::from_raw_parts(self.start, self.len) }
    }
}

/// A `gss_OID_desc`.
#[repr(C)]
pub(crate) struct Oid {
    len: u32,
    start: *const u8,
}

impl Oid {
    /// 1.2.840.113554.1.2.2, the Kerberos 5 mechanism.
    pub(crate) const KERBEROS: Self = Self::new(b"\x2a\x86\x48\x86\xf7\x12\x01\x02\x02");
    /// 1.2.840.113554.1.2.1.4, the type of a name of the form `service@host`.
    pub(crate) const HOST_BASED_SERVICE: Self =
        Self::new(b"\x2a\x86\x48\x86\xf7\x12\x01\x02\x01\x04");

    const fn new(der: &'static [u8]) -> Self {
        Self {
            len: der.len() as u32,
            start: der.as_ptr(),
        }
    }
}

/// A `gss_OID_set_desc` or a `gss_key_value_set_desc`.
#[repr(C)]
pub(crate) struct Set<Count, T> {
    pub(crate) count: Count,
    pub(crate) members: *const T,
}

/// A `gss_key_value_element_desc`.
#[repr(C)]
pub(crate) struct KeyValue {
    pub(crate) key: *const c_char,
    pub(crate) value: *const c_char,
}

/// Declares the table of functions. Each takes a pointer to the minor status first, and returns the
/// major status.
macro_rules! functions {
    ($(fn $name:ident($($argument:ty),*);)+) => {
        pub(crate) struct Library {
            $(pub(crate) $name: unsafe extern "C" fn(&mut u32, $($argument),*) -> u32,)+
            _loaded: libloading::Library,
        }

        impl Library {
            fn open() -> Result<Self, libloading::Error> {
                // SAFETY: loading the library only registers its error tables, and the types are
                // those of its headers.
                unsafe {
                    let loaded = libloading::Library::new(FILE)?;
                    Ok(Self {
                        $($name: *loaded.get(stringify!($name))?,)+
                        _loaded: loaded,
                    })
                }
            }
        }
    };
}

type Output = *mut Buffer<'static>;
/// An argument that is always left out, by passing null.
type Unused = *mut c_void;

functions! {
    fn gss_accept_sec_context(
        &mut Handle, Handle, &Buffer, Unused, &mut Handle, Unused, Output, Unused, &mut u32, Unused
    );
    fn gss_acquire_cred_from(
        Handle, u32, &Set<usize, Oid>, c_int, &Set<u32, KeyValue>, &mut Handle, Unused, Unused
    );
    fn gss_delete_sec_context(&mut Handle, Unused);
    fn gss_display_name(Handle, Output, Unused);
    fn gss_display_status(u32, c_int, &Oid, &mut u32, Output);
    fn gss_get_mic(Handle, u32, &Buffer, Output);
    fn gss_import_name(&Buffer, &Oid, &mut Handle);
    fn gss_init_sec_context(
        Handle, &mut Handle, Handle, &Oid, u32, u32, Unused, &Buffer, Unused, Output, Unused, &mut u32
    );
    fn gss_localname(Handle, &Oid, Output);
    fn gss_release_buffer(Output);
    fn gss_release_cred(&mut Handle);
    fn gss_release_name(&mut Handle);
    fn gss_unwrap(Handle, &Buffer, Output, &mut c_int, Unused);
    fn gss_verify_mic(Handle, &Buffer, &Buffer, Unused);
    fn gss_wrap(Handle, c_int, u32, &Buffer, &mut c_int, Output);
}

impl Library {
    /// Loads the library, on first use and for good. The error is the text of `dlerror`.
    pub(crate) fn load() -> Result<&'static Self, &'static str> {
        static LIBRARY: OnceLock<Result<Library, String>> = OnceLock::new();
        let why = |error: libloading::Error| error.source().unwrap_or(&error).to_string();
        let library = LIBRARY.get_or_init(|| Self::open().map_err(why));
        library.as_ref().map_err(String::as_str)
    }
}

pub(crate) const UNUSED: Unused = ptr::null_mut();
const FILE: &str = "libgssapi_krb5.so.2";
