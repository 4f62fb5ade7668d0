//! Reads exports files into entries.
//!
//! At a reload, a mistake must not take an export away from its clients. So an entry that no longer
//! parses, or a file that can no longer be read, is replaced by its entries from the previous
//! reading.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::entry::{ClientSpec, EntryParser, ExportEntry};
use super::paths::EntryPath;
use super::{Diagnostic, SourceLine, client, lexer};
use crate::hang_guard::{HangGuard, NO_ANSWER};
use crate::policy::Resolver;

/// The entries of the exports files, whether or not they can be served.
#[derive(Clone, Debug, Default)]
pub(crate) struct ParsedFiles {
    pub(super) entries: Vec<ExportEntry>,
    /// The files that could not be read, or their directory `FILE.d`. Each comes with the number of
    /// entries that precede it.
    pub(super) unreadable: Vec<(PathBuf, usize)>,
    pub(super) warnings: Vec<Diagnostic>,
    pub(super) errors: Vec<Diagnostic>,
}

/// Why the files are read, which decides how long they are waited for.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum ReadReason {
    /// Wait as long as it takes. If a file were skipped, its restrictions would be missing, and its
    /// hosts could get in through other entries.
    Start,
    /// Wait a few seconds, after which a file keeps its previous rules.
    Reload,
}

impl ParsedFiles {
    /// Reads `file`, and then every `*.exports` in the directory `file.d`, if there is one.
    pub(super) fn read(file: &Path, resolver: &dyn Resolver, reason: ReadReason) -> Self {
        let mut files = Self::default();
        let mut parser = EntryParser::new(resolver);
        files.read_file(file, &mut parser, reason);
        let directory = file.with_added_extension("d");
        static GUARD: HangGuard<PathBuf, io::Result<Vec<PathBuf>>> = HangGuard::new(WAIT, WAIT);
        match reason.read(&GUARD, &directory, extra_files) {
            Ok(extra) => {
                for path in extra {
                    files.read_file(&path, &mut parser, reason);
                }
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => files.skip(&directory, &error, &mut parser),
        }
        files.warnings = parser.warnings;
        files.errors = parser.errors;
        files
    }

    fn read_file(&mut self, path: &Path, parser: &mut EntryParser, reason: ReadReason) {
        static GUARD: HangGuard<PathBuf, io::Result<Vec<u8>>> = HangGuard::new(WAIT, WAIT);
        match reason.read(&GUARD, path, load) {
            Ok(text) => {
                let entries = parser.parse(&SourceLine::of(path), &lexer::split(&text));
                self.entries.extend(entries);
            }
            Err(error) => self.skip(path, &error, parser),
        }
    }

    fn skip(&mut self, path: &Path, error: &io::Error, parser: &mut EntryParser) {
        self.unreadable.push((path.to_owned(), self.entries.len()));
        let why = format!("cannot read it: {error}");
        parser.errors.push(SourceLine::of(path).diagnostic(why));
    }

    /// Merges in the `previous` reading, for a reload. Whatever cannot be read or parsed keeps its
    /// previous entries, and a path that does not answer keeps its previous resolution.
    pub(crate) fn or_previous(&self, previous: &Self) -> Self {
        let mut files = Self {
            entries: Vec::new(),
            ..self.clone()
        };
        let mut earlier: HashMap<&Path, Vec<&ExportEntry>> = HashMap::new();
        for entry in previous.entries.iter().filter(|entry| entry.has_rules()) {
            let same_path = earlier.entry(&entry.location.written).or_default();
            same_path.push(entry);
        }
        // An earlier entry whose clients are now in a well-formed entry is not taken for the
        // predecessor of a malformed one.
        let well_formed = self.entries.iter().filter(|entry| !entry.is_malformed);
        let named: HashSet<_> = well_formed.flat_map(ExportEntry::client_keys).collect();
        let mut carried = HashSet::new();
        let mut unreadable = self.unreadable.iter().peekable();
        for (position, entry) in self.entries.iter().enumerate() {
            // Among clients of one kind the first match wins, so the kept entries of an unreadable
            // file must go where that file's entries were.
            while let Some((path, _)) = unreadable.next_if(|(_, before)| *before == position) {
                files.keep_file(path, previous);
            }
            let same_path = earlier.get(&*entry.location.written);
            let mut kept = match same_path.filter(|_| entry.is_malformed) {
                Some(same_path) => predecessors(entry, same_path, &named),
                None => Vec::new(),
            };
            let rest = if kept.is_empty() {
                entry.clone()
            } else {
                entry.without_covered_clients(&kept, &named)
            };
            // Several entries may have the same predecessor, which is kept only once.
            kept.retain(|&entry| carried.insert(std::ptr::from_ref(entry)));
            files.keep(&kept, &entry.source);
            files.entries.push(rest);
        }
        for (path, _) in unreadable {
            files.keep_file(path, previous);
        }
        let known = previous
            .locations()
            .map(|location| (location.written.clone(), location.clone()));
        files.replace_guesses(&known.collect());
        files
    }

    /// Tries again to resolve the paths that did not answer. `None` if there is still no answer.
    pub(crate) fn resolve_again(&self) -> Option<Self> {
        let guesses = self.locations().filter(|location| location.is_guess);
        let found = EntryPath::resolve_all(guesses.map(|location| location.written.clone()));
        if found.values().all(|location| location.is_guess) {
            return None;
        }
        let mut files = self.clone();
        files.replace_guesses(&found);
        Some(files)
    }

    /// The paths of the entries, and of the mount points that they require.
    fn locations(&self) -> impl Iterator<Item = &EntryPath> {
        self.entries.iter().flat_map(|entry| {
            let mount_points = entry.clients.iter().flat_map(|client| &client.mount_point);
            mount_points.chain([&entry.location])
        })
    }

    fn replace_guesses(&mut self, known: &HashMap<PathBuf, EntryPath>) {
        for entry in &mut self.entries {
            let mount_points = entry
                .clients
                .iter_mut()
                .flat_map(|client| &mut client.mount_point);
            for location in mount_points.chain([&mut entry.location]) {
                if let Some(known) = known.get(&location.written).filter(|_| location.is_guess) {
                    location.clone_from(known);
                }
            }
        }
    }

    fn keep_file(&mut self, path: &Path, previous: &Self) {
        let entries = previous.entries.iter();
        let kept = Vec::from_iter(entries.filter(|entry| entry.source.file.starts_with(path)));
        self.keep(&kept, &SourceLine::of(path));
    }

    fn keep(&mut self, entries: &[&ExportEntry], instead_of: &SourceLine) {
        self.entries.extend(entries.iter().copied().cloned());
        if entries.iter().any(|entry| entry.has_rules()) {
            let warning = instead_of.diagnostic("its previous rules stay in force");
            self.warnings.push(warning);
        }
    }

    /// Whether any host or netgroup could not be looked up.
    pub(crate) fn has_unresolved(&self) -> bool {
        let mut clients = self.entries.iter().flat_map(|entry| &entry.clients);
        clients.any(|client| client.is_unresolved())
    }

    /// Tries again to look up the unresolved names. `None` if none of them is found.
    pub(crate) fn look_up_again(&self, resolver: &dyn Resolver) -> Option<Self> {
        let mut files = self.clone();
        let mut found = HashMap::new();
        let mut has_found_any = false;
        let clients = files
            .entries
            .iter_mut()
            .flat_map(|entry| &mut entry.clients);
        for client in clients.filter(|client| client.is_unresolved()) {
            let look_up = |name: &String| client::look_up(name, resolver).ok();
            client.hosts = found
                .entry(client.name.clone())
                .or_insert_with_key(look_up)
                .clone();
            has_found_any |= !client.is_unresolved();
        }
        has_found_any.then_some(files)
    }
}

impl ExportEntry {
    fn has_rules(&self) -> bool {
        self.clients.iter().any(|client| client.options.is_some())
    }

    /// Reduces a malformed entry to the clients that its `predecessors` do not cover, and removes
    /// their options. That leaves them out explicitly. Otherwise they would get whatever another
    /// entry gives to a wider set of hosts.
    fn without_covered_clients(
        &self,
        predecessors: &[&Self],
        named: &HashSet<(&Path, &str)>,
    ) -> Self {
        let earlier = predecessors.iter().flat_map(|entry| &entry.clients);
        let names = HashSet::<&str>::from_iter(earlier.clone().map(|client| &*client.name));
        let sets = earlier.filter(|client| client.rank() > 0);
        let sets = Vec::from_iter(sets.filter_map(ClientSpec::known_hosts));
        let is_new = |client: &ClientSpec| {
            !names.contains(&*client.name)
                && !named.contains(&(&*self.location.written, &*client.name))
                && client
                    .known_hosts()
                    .is_some_and(|own| !sets.iter().any(|set| set.covers(own)))
        };
        let mut entry = self.clone();
        entry.clients.retain(is_new);
        for client in &mut entry.clients {
            client.options = None;
        }
        entry
    }

    /// A key for each client: the entry's path and the client's name.
    fn client_keys(&self) -> impl Iterator<Item = (&Path, &str)> {
        let path = &*self.location.written;
        self.clients.iter().map(move |client| (path, &*client.name))
    }
}

/// Finds which of the `earlier` entries for the same path the malformed `entry` used to be. These
/// are the ones that share a client with it. If none does, they are the ones that share no client
/// with any well-formed entry.
fn predecessors<'a>(
    entry: &ExportEntry,
    earlier: &[&'a ExportEntry],
    named: &HashSet<(&Path, &str)>,
) -> Vec<&'a ExportEntry> {
    let own: HashSet<_> = entry.client_keys().collect();
    let has_any = |entry: &ExportEntry, client_keys: &HashSet<(&Path, &str)>| {
        entry.client_keys().any(|key| client_keys.contains(&key))
    };
    let mut found = earlier.to_vec();
    if earlier.iter().any(|entry| has_any(entry, &own)) {
        found.retain(|entry| has_any(entry, &own));
    } else {
        found.retain(|entry| !has_any(entry, named));
    }
    found
}

/// The path of each entry in `file` and `file.d`, as far as they can be read.
pub(super) fn written_paths(file: &Path) -> Vec<PathBuf> {
    let extra = extra_files(&file.with_added_extension("d")).unwrap_or_default();
    let files = std::iter::once(file).chain(extra.iter().map(PathBuf::as_path));
    let entries = files.flat_map(load).flat_map(|text| lexer::split(&text));
    let paths = entries.map(|words| PathBuf::from(OsStr::from_bytes(&words[0].bytes)));
    paths.filter(|path| path.is_absolute()).collect()
}

impl ReadReason {
    fn read<T: Send + 'static>(
        self,
        guard: &HangGuard<PathBuf, io::Result<T>>,
        path: &Path,
        read: fn(&Path) -> io::Result<T>,
    ) -> io::Result<T> {
        if self == Self::Start {
            return read(path);
        }
        // A late answer is of no use, as the file may have been edited since an earlier reload
        // timed out.
        guard.discard_late_answers();
        let own = path.to_owned();
        let answer = guard.run(path.to_owned(), move || read(&own));
        answer.unwrap_or_else(|| Err(io::Error::other(NO_ANSWER)))
    }
}

fn load(path: &Path) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    let mut file = File::open(path)?.take(FILE_BYTES_MAX + 1);
    file.read_to_end(&mut text)?;
    if text.len() as u64 > FILE_BYTES_MAX {
        return Err(io::Error::other("it is longer than 16 MiB"));
    } else if text.contains(&0) {
        return Err(io::Error::other(
            "it has NUL bytes; if it is UTF-16, save it as UTF-8",
        ));
    }
    Ok(text)
}

/// Lists the `*.exports` files in `directory`, sorted by name. Numbers are compared by value, so
/// `9.exports` comes before `10.exports`.
fn extra_files(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(directory)? {
        let name = entry?.file_name();
        let bytes = name.as_bytes();
        if bytes.ends_with(b".exports") && bytes[0] != b'.' && !directory.join(&name).is_dir() {
            names.push(name);
        }
    }
    names.sort_by_cached_key(|name| {
        let runs = name
            .as_bytes()
            .chunk_by(|a, b| a.is_ascii_digit() && b.is_ascii_digit());
        // A number with a leading zero counts as a fraction, and comes first whatever its length.
        let key = |run: &[u8]| match run[0] {
            b'1'..=b'9' => (b'1', run.len(), run.to_vec()),
            first => (first, 0, run.to_vec()),
        };
        Vec::from_iter(runs.map(key))
    });
    Ok(names.iter().map(|name| directory.join(name)).collect())
}

const FILE_BYTES_MAX: u64 = 16 << 20;
const WAIT: Duration = Duration::from_secs(3);
