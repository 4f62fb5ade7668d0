//! The C library's name services. Each function returns `None` if its lookup failed.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io;
use std::mem::MaybeUninit;
use std::net::IpAddr;
use std::ptr::{null, null_mut};

use flitfs_rpc::SysCredential;

/// The name and the aliases of `address`. The list is empty if it is known to have no name.
pub(super) fn host_names(address: IpAddr) -> Option<Vec<String>> {
    let (family, octets) = match address {
        IpAddr::V4(ip) => (libc::AF_INET, ip.octets().to_vec()),
        IpAddr::V6(ip) => (libc::AF_INET6, ip.octets().to_vec()),
    };
    let mut buffer: Vec<c_char> = vec![0; BUFFER_BYTES];
    let mut entry = MaybeUninit::<libc::hostent>::uninit();
    let mut found = null_mut();
    let mut failure = 0;
    // SAFETY: each pointer is valid for its type, or for the length that follows it.
    unsafe {
        gethostbyaddr_r(
            octets.as_ptr().cast(),
            octets.len() as libc::socklen_t,
            family,
            entry.as_mut_ptr(),
            buffer.as_mut_ptr(),
            buffer.len(),
            &mut found,
            &mut failure,
        );
    }
    // SAFETY: `found` is null, or points to `entry`, which the call has then filled.
    let Some(entry) = (unsafe { found.as_ref() }) else {
        return matches!(failure, HOST_NOT_FOUND | NO_DATA).then(Vec::new);
    };
    // SAFETY: the strings lie in `buffer`, and so does the list of aliases, which ends with a null.
    let names = unsafe {
        let aliases = (0..).map_while(|position| copy_string(*entry.h_aliases.add(position)));
        copy_string(entry.h_name)
            .into_iter()
            .chain(aliases)
            .collect()
    };
    Some(names)
}

/// The canonical name of `host`, which is fully qualified if the name service knows its domain.
pub(super) fn canonical_name(host: &CStr) -> Option<String> {
    // SAFETY: an `addrinfo` holds only integers and pointers, for which zero is valid.
    let mut hints: libc::addrinfo = unsafe { std::mem::zeroed() };
    hints.ai_flags = libc::AI_CANONNAME;
    let mut found = null_mut();
    // SAFETY: each pointer is valid for its type, and the service may be null.
    if unsafe { libc::getaddrinfo(host.as_ptr(), null(), &hints, &mut found) } != 0 {
        return None;
    }
    // SAFETY: the call succeeded, so `found` is a list of at least one entry, which we must free.
    unsafe {
        let name = copy_string((*found).ai_canonname);
        libc::freeaddrinfo(found);
        name
    }
}

/// The hosts in a netgroup. A member with an empty host part is ignored, as exports(5) says.
#[cfg(target_env = "gnu")]
pub(super) fn netgroup_hosts(group: &str) -> Option<Vec<String>> {
    use parking_lot::Mutex;

    unsafe extern "C" {
        fn setnetgrent(group: *const c_char) -> c_int;
        fn getnetgrent(
            host: *mut *mut c_char,
            user: *mut *mut c_char,
            domain: *mut *mut c_char,
        ) -> c_int;
        fn endnetgrent();
    }
    /// The C library has one cursor for the whole process.
    static CURSOR: Mutex<()> = Mutex::new(());

    let group = CString::new(group).ok()?;
    let _cursor = CURSOR.lock();
    let mut hosts = Vec::new();
    let [mut host, mut user, mut domain] = [null_mut(); 3];
    // SAFETY: the cursor is ours, and each string is copied before the next call replaces it.
    unsafe {
        let exists = setnetgrent(group.as_ptr()) == 1;
        while exists && getnetgrent(&mut host, &mut user, &mut domain) == 1 {
            hosts.extend(copy_string(host));
        }
        endnetgrent();
        exists.then_some(hosts)
    }
}

/// Only glibc has netgroups.
#[cfg(not(target_env = "gnu"))]
pub(super) fn netgroup_hosts(_: &str) -> Option<Vec<String>> {
    None
}

/// All groups of a user. The list is empty if there is no such user.
pub(super) fn groups_of(uid: u32) -> Option<Vec<u32>> {
    // SAFETY: `find_user` passes pointers that are valid for their types, or for `len`.
    let user = find_user(|entry, start, len, found| unsafe {
        libc::getpwuid_r(uid, entry, start, len, found)
    });
    Some(user?.map_or_else(Vec::new, |user| user.groups.into_vec()))
}

/// The user of this name, if there is one. Unlike the others, this reports a failure as an error.
pub(crate) fn user_named(name: &[u8]) -> io::Result<Option<SysCredential>> {
    let Ok(name) = CString::new(name) else {
        return Ok(None);
    };
    // SAFETY: as above, and the name ends with a NUL.
    let user = find_user(|entry, start, len, found| unsafe {
        libc::getpwnam_r(name.as_ptr(), entry, start, len, found)
    });
    user.ok_or_else(|| io::Error::other(format!("cannot look up the user {name:?}")))
}

/// The user that `get`, a function like `getpwuid_r`, finds.
fn find_user(
    get: impl FnOnce(*mut libc::passwd, *mut c_char, usize, &mut *mut libc::passwd) -> c_int,
) -> Option<Option<SysCredential>> {
    let mut buffer: Vec<c_char> = vec![0; BUFFER_BYTES];
    let mut entry = MaybeUninit::<libc::passwd>::uninit();
    let mut found = null_mut();
    let failure = get(
        entry.as_mut_ptr(),
        buffer.as_mut_ptr(),
        buffer.len(),
        &mut found,
    );
    // SAFETY: `found` is null, or points to `entry`, which the call has then filled.
    let Some(user) = (unsafe { found.as_ref() }) else {
        return matches!(failure, 0 | libc::ENOENT | libc::ESRCH).then_some(None);
    };
    let mut groups = vec![0; GROUPS_MAX];
    let mut count = GROUPS_MAX as c_int;
    // SAFETY: the name lies in `buffer`, and `groups` has room for `count`.
    let listed =
        unsafe { libc::getgrouplist(user.pw_name, user.pw_gid, groups.as_mut_ptr(), &mut count) };
    groups.truncate(usize::try_from(listed).and(count.try_into()).ok()?);
    Some(Some(SysCredential {
        uid: user.pw_uid,
        gid: user.pw_gid,
        groups: groups[..].into(),
    }))
}

/// Copies a C string, or returns `None` for a null pointer.
///
/// # Safety
///
/// `string` is null or ends with a NUL.
unsafe fn copy_string(string: *const c_char) -> Option<String> {
    // SAFETY: `string` is not null, so the caller guarantees that it ends with a NUL.
    (!string.is_null()).then(|| unsafe { CStr::from_ptr(string) }.to_string_lossy().into())
}

unsafe extern "C" {
    fn gethostbyaddr_r(
        address: *const c_void,
        len: libc::socklen_t,
        family: c_int,
        entry: *mut libc::hostent,
        buffer: *mut c_char,
        buffer_len: usize,
        found: *mut *mut libc::hostent,
        failure: *mut c_int,
    ) -> c_int;
}

const HOST_NOT_FOUND: c_int = 1;
const NO_DATA: c_int = 4;
/// Room for the strings of one host or user.
const BUFFER_BYTES: usize = 64 * 1024;
/// Linux's `NGROUPS_MAX`.
const GROUPS_MAX: usize = 65_536;
