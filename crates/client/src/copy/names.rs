//! Detecting different names that the destination treats as the same.
//!
//! A file system may ignore case, Unicode normalization, or dots and spaces at the end of a name.
//! Writing `a` there would replace `A`. Names that differ only in these ways are called variants.
//!
//! NFS reports only whether case is ignored, and Linux reports nothing, so this module observes the
//! directory: if a lookup finds a name that the listing lacks, it has found a variant. A sync has
//! the listing anyway. Any other copy reads the listing only if a lookup finds a variant of the
//! name too.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::io::ErrorKind;
use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStrExt;

use tokio::sync::{Mutex, OnceCell};
use unicode_normalization::UnicodeNormalization;

use super::side::{Destination, Source};
use crate::{Cause, Result};

/// The name that a file is to get.
pub(super) struct DestName {
    pub(super) text: OsString,
    /// Whether the copy has already put a variant of this name in the same directory.
    pub(super) follows_variant: bool,
}

impl From<OsString> for DestName {
    fn from(text: OsString) -> Self {
        Self {
            text,
            follows_variant: false,
        }
    }
}

/// What is known of the names in one directory of the destination.
#[derive(Default)]
pub(super) struct DestinationNames {
    /// Whether some name was also found in the other case.
    may_ignore_case: OnceCell<bool>,
    pub(super) listed: Mutex<NameSet>,
}

impl DestinationNames {
    /// Fails if `found`, which a lookup of `name` in `dir` gave, really has another name.
    pub(super) async fn check<D: Destination>(
        &self,
        dir: &D,
        name: &DestName,
        found: &D::Entry,
    ) -> Result<()> {
        if self.listed.lock().await.contains(name) {
            return Ok(());
        }
        if !name.follows_variant && !self.finds_variant(dir, &name.text).await? {
            return Ok(());
        }
        // Nothing but an earlier variant can have put a file in a directory that we made.
        let is_own = dir.is_new() && !found.metadata().is_dir();
        if is_own || !self.is_listed(dir, name).await? {
            return Err(found.error(Cause::NameCollision));
        }
        Ok(())
    }

    /// Whether `dir` lists a file under exactly this name. The listing is read again only if the
    /// cached one leaves that in doubt.
    async fn is_listed(&self, dir: &impl Destination, name: &DestName) -> Result<bool> {
        let mut listed = self.listed.lock().await;
        let is_taken = listed.count_variants(&name.text) > 0 && !listed.has(&name.text);
        if !is_taken && !listed.contains(name) {
            *listed = NameSet::of(dir.as_entry()).await?;
        }
        if listed.contains(name) || !listed.has(&name.text) {
            return Ok(listed.contains(name));
        }
        drop(listed);
        // The name is listed, but its earlier variant is not. Either that variant was stored under
        // this name, or its copy failed. Look-ups of other variants tell the two cases apart.
        let longer = IGNORED_AT_END.map(|end| {
            let mut longer = name.text.clone();
            longer.push(end.to_string());
            longer
        });
        let variants = other_case(&name.text).into_iter().chain(longer);
        Ok(!any_exists(dir, variants.chain(other_spellings(&name.text)).collect()).await?)
    }

    async fn finds_variant(&self, dir: &impl Destination, name: &OsStr) -> Result<bool> {
        if let Some(other_case) = other_case(name) {
            let may_ignore_case = self
                .may_ignore_case
                .get_or_try_init(|| any_exists(dir, vec![other_case]));
            if *may_ignore_case.await? {
                return Ok(true);
            }
        }
        any_exists(dir, other_spellings(name)).await
    }
}

/// The name with its ASCII letters in another case, if it has any.
fn other_case(name: &OsStr) -> Option<OsString> {
    let cases = [name.to_ascii_lowercase(), name.to_ascii_uppercase()];
    cases.into_iter().find(|other| other != name)
}

/// The name without what may be ignored at its end, and in the other forms and cases of Unicode.
fn other_spellings(name: &OsStr) -> Vec<OsString> {
    let Some(name) = name.to_str() else {
        return Vec::new();
    };
    let mut spellings = BTreeSet::from([name.trim_end_matches(IGNORED_AT_END).to_owned()]);
    if !name.is_ascii() {
        spellings.extend([name.nfc().collect(), name.nfd().collect()]);
        spellings.extend([name.to_lowercase(), name.to_uppercase()]);
    }
    spellings.retain(|spelling| spelling != name && !spelling.is_empty());
    spellings.into_iter().map(OsString::from).collect()
}

/// Names in one directory, each as the hashes of its folded form and of the name itself.
#[derive(Clone, Default)]
pub(super) struct NameSet(BTreeSet<(u64, u64)>);

impl NameSet {
    async fn of<E: Source>(dir: E) -> Result<Self> {
        let mut listing = dir.list().await?;
        let mut listed = Self::default();
        while let Some(entry) = E::next(&mut listing).await {
            match entry {
                Ok(entry) => _ = listed.insert(entry.name()),
                // One of our temporary files has just been renamed.
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => return Err(error),
            }
        }
        Ok(listed)
    }

    /// Returns whether the name is new.
    pub(super) fn insert(&mut self, name: &OsStr) -> bool {
        self.0.insert((folded_hash(name), hash(name)))
    }

    /// Inserts the next name of a source directory.
    pub(super) fn add(&mut self, name: &OsStr) -> DestName {
        let folded = folded_hash(name);
        let follows_variant = self.0.range(variants(folded)).next().is_some();
        self.0.insert((folded, hash(name)));
        DestName {
            text: name.into(),
            follows_variant,
        }
    }

    /// Returns whether the name was there.
    pub(super) fn remove(&mut self, name: &OsStr) -> bool {
        self.0.remove(&(folded_hash(name), hash(name)))
    }

    pub(super) fn remove_variants(&mut self, name: &OsStr) {
        let variants = variants(folded_hash(name));
        self.0.extract_if(variants, |_| true).for_each(drop);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether it holds the name or a variant of it.
    pub(super) fn has_variant(&self, name: &OsStr) -> bool {
        self.count_variants(name) > 0
    }

    /// Whether the name is listed as a file of its own. If a variant was copied earlier, that must
    /// be listed too, or else it may have been stored under this name.
    fn contains(&self, name: &DestName) -> bool {
        self.has(&name.text) && (!name.follows_variant || self.count_variants(&name.text) > 1)
    }

    pub(super) fn has(&self, name: &OsStr) -> bool {
        self.0.contains(&(folded_hash(name), hash(name)))
    }

    /// The number of listed variants, including the name itself, but at most two.
    fn count_variants(&self, name: &OsStr) -> usize {
        self.0.range(variants(folded_hash(name))).take(2).count()
    }
}

/// The part of a [`NameSet`] that holds the names with this folded form.
fn variants(folded: u64) -> RangeInclusive<(u64, u64)> {
    (folded, 0)..=(folded, u64::MAX)
}

async fn any_exists(dir: &impl Destination, names: Vec<OsString>) -> Result<bool> {
    for name in names {
        match dir.look_up(&name).await {
            Ok(_) => return Ok(true),
            Err(error) if error.cause().is_lasting() => return Err(error),
            Err(_) => {}
        }
    }
    Ok(false)
}

/// A hash that is equal for all the variants of a name.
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
