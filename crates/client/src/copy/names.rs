//! Names that a destination may take for one another.
//!
//! A file system may ignore case, Unicode normalization, or dots and spaces at the end of a name.
//! Writing `a` there would replace `A`. NFS tells only of case, and Linux of nothing, so we go by
//! what a directory does: if a lookup finds a name that its listing lacks, it has found another
//! file. A sync has the listing anyway. Otherwise it is read only if a variant of the name is found
//! too.

use std::collections::{BTreeSet, HashSet};
use std::ffi::{OsStr, OsString};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;

use tokio::sync::{Mutex, OnceCell};
use unicode_normalization::UnicodeNormalization;

use super::side::{Destination, Source};
use crate::{Cause, Result};

/// The name that a file is to get.
pub(super) struct Name {
    pub(super) text: OsString,
    /// Whether the copy has already put a variant of it in the same directory.
    pub(super) follows_variant: bool,
}

impl From<OsString> for Name {
    fn from(text: OsString) -> Self {
        Self {
            text,
            follows_variant: false,
        }
    }
}

/// The names met so far in one directory of the source, as hashes of their folded forms.
#[derive(Default)]
pub(super) struct SourceNames(HashSet<u64>);

impl SourceNames {
    pub(super) fn add(&mut self, name: &OsStr) -> Name {
        Name {
            text: name.into(),
            follows_variant: !self.0.insert(folded_hash(name)),
        }
    }
}

/// What is known of the names in one directory of the destination.
#[derive(Default)]
pub(super) struct DestinationNames {
    /// Whether some name was also found in the other case.
    may_ignore_case: OnceCell<bool>,
    pub(super) listed: Mutex<ListedNames>,
}

impl DestinationNames {
    /// Fails if `found`, which a lookup of `name` in `dir` gave, really has another name.
    pub(super) async fn check<D: Destination>(
        &self,
        dir: &D,
        name: &Name,
        found: &D::Entry,
    ) -> Result<()> {
        if self.listed.lock().await.contains(name) {
            return Ok(());
        }
        if !name.follows_variant && !self.finds_variant(dir, &name.text).await? {
            return Ok(());
        }
        let mut listed = self.listed.lock().await;
        if !listed.contains(name) {
            *listed = ListedNames::of(dir.itself()).await?;
        }
        if !listed.contains(name) {
            return Err(found.error(Cause::NameCollision));
        }
        Ok(())
    }

    async fn finds_variant(&self, dir: &impl Destination, name: &OsStr) -> Result<bool> {
        let cases = [name.to_ascii_lowercase(), name.to_ascii_uppercase()];
        if let Some(other_case) = cases.iter().find(|&other| other != name) {
            let may_ignore_case = self
                .may_ignore_case
                .get_or_try_init(|| exists(dir, other_case));
            if *may_ignore_case.await? {
                return Ok(true);
            }
        }
        let Some(name) = name.to_str() else {
            return Ok(false);
        };
        let mut variants = vec![name.trim_end_matches(IGNORED_AT_END).to_owned()];
        if !name.is_ascii() {
            variants.extend([name.nfc().collect(), name.nfd().collect()]);
            variants.extend([name.to_lowercase(), name.to_uppercase()]);
        }
        for variant in variants {
            if variant != name && !variant.is_empty() && exists(dir, variant.as_ref()).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// The hashes of each listed name's folded form and of the name itself.
#[derive(Default)]
pub(super) struct ListedNames(BTreeSet<(u64, u64)>);

impl ListedNames {
    async fn of<E: Source>(dir: E) -> Result<Self> {
        let (mut listing, mut listed) = (dir.list().await?, Self::default());
        while let Some(entry) = E::next(&mut listing).await {
            match entry {
                Ok(entry) => listed.insert(entry.name()),
                // One of our temporary files has just been renamed.
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => return Err(error),
            }
        }
        Ok(listed)
    }

    pub(super) fn insert(&mut self, name: &OsStr) {
        self.0.insert((folded_hash(name), hash(name)));
    }

    /// An earlier variant must be there beside it, or else that may have been stored under this name.
    fn contains(&self, name: &Name) -> bool {
        let folded = folded_hash(&name.text);
        let mut variants = self.0.range((folded, 0)..=(folded, u64::MAX));
        self.0.contains(&(folded, hash(&name.text)))
            && (!name.follows_variant || variants.nth(1).is_some())
    }
}

async fn exists(dir: &impl Destination, name: &OsStr) -> Result<bool> {
    match dir.look_up(name).await {
        Err(error) if error.cause().is_lasting() => Err(error),
        found => Ok(found.is_ok()),
    }
}

/// The same for any two names that a file system may confuse.
fn folded_hash(name: &OsStr) -> u64 {
    let Some(name) = name.to_str() else {
        return hash(name.as_bytes().to_ascii_lowercase());
    };
    let name = name.trim_end_matches(IGNORED_AT_END);
    if name.is_ascii() {
        return hash(name.to_ascii_lowercase());
    }
    let upper = name.nfkd().flat_map(char::to_uppercase);
    hash(String::from_iter(upper.flat_map(char::to_lowercase)))
}

fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

/// What FAT, and NTFS under Windows' rules, drop from the end of a name.
const IGNORED_AT_END: [char; 2] = ['.', ' '];
