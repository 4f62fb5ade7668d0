//! Parses the entries of an exports file. An entry is a path and its clients.
//!
//! A mistake affects only the clients that it concerns. They stay in the entry, but without
//! options, so that `plan` can keep their hosts from matching a wider client. Much of this file
//! therefore guesses which path and which hosts a malformed line was meant to name.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::client::ClientHosts;
use super::lexer::Word;
use super::options::ParsedOptions;
use super::paths::{EntryPath, is_directory};
use super::{Diagnostic, SourceLine, client};
use crate::policy::{Clients, Options, Resolver};

#[derive(Clone, Debug)]
pub(super) struct ExportEntry {
    pub(super) source: SourceLine,
    pub(super) location: EntryPath,
    pub(super) clients: Vec<ClientSpec>,
    /// Whether any part of the entry does not parse.
    pub(super) is_malformed: bool,
}

/// One `NAME(OPTIONS)` of an entry.
#[derive(Clone, Debug)]
pub(super) struct ClientSpec {
    pub(super) name: String,
    pub(super) source: SourceLine,
    /// `None` if the name is invalid.
    pub(super) hosts: Option<ClientHosts>,
    /// `None` if the options do not parse, or cannot be honoured.
    pub(super) options: Option<Options>,
    /// The path that must be a mount point for the client to be served.
    pub(super) mount_point: Option<EntryPath>,
    /// Whether the client has `fsid=0`, even if its other options are wrong.
    pub(super) is_root: bool,
}

impl ClientSpec {
    pub(super) fn known_hosts(&self) -> Option<&Clients> {
        let hosts = self.hosts.as_ref().filter(|hosts| !hosts.is_unresolved)?;
        Some(&hosts.clients)
    }

    pub(super) fn is_unresolved(&self) -> bool {
        self.hosts.as_ref().is_some_and(|hosts| hosts.is_unresolved)
    }

    /// The client's position in the order of matching. An invalid name could be meant as a single
    /// host, so it comes first.
    pub(super) fn rank(&self) -> u8 {
        self.hosts.as_ref().map_or(0, |hosts| hosts.clients.rank())
    }

    /// Whether the name is like `gss/krb5`, which stands for a security flavor and not for hosts.
    pub(super) fn is_kerberos(&self) -> bool {
        self.name.starts_with("gss/")
    }
}

pub(super) struct EntryParser<'a> {
    resolver: &'a dyn Resolver,
    /// The result for each client name, so that it is looked up only once.
    hosts: HashMap<String, Result<ClientHosts, String>>,
    /// The result for each path, so that it is resolved only once.
    locations: HashMap<PathBuf, EntryPath>,
    pub(super) warnings: Vec<Diagnostic>,
    pub(super) errors: Vec<Diagnostic>,
}

/// The options collected so far: an entry's defaults, or one client's options on top of those.
#[derive(Clone)]
struct PendingOptions {
    /// `None` after a mistake.
    parsed: Option<ParsedOptions>,
    is_root: bool,
}

impl PendingOptions {
    const NFSD: Self = Self {
        parsed: Some(ParsedOptions::DEFAULT),
        is_root: false,
    };

    /// A copy for a client whose options are unknown because of a mistake.
    fn invalidated(&self) -> Self {
        Self {
            parsed: None,
            is_root: self.is_root,
        }
    }
}

impl<'a> EntryParser<'a> {
    pub(super) fn new(resolver: &'a dyn Resolver) -> Self {
        Self {
            resolver,
            hosts: HashMap::new(),
            locations: HashMap::new(),
            warnings: Vec::new(),
            errors: Vec::new(),
        }
    }

    /// Parses `lines`, which holds the words of each logical line of `file`.
    pub(super) fn parse(&mut self, file: &SourceLine, lines: &[Vec<Word>]) -> Vec<ExportEntry> {
        let lines = Vec::from_iter(lines.iter().flat_map(|words| self.split_at_paths(words)));
        let paths = lines
            .iter()
            .filter(|(_, start)| *start != SegmentStart::Client);
        let paths = paths.map(|(words, _)| path_in(&words[0]));
        self.locations.extend(EntryPath::resolve_all(paths));
        let mut entries = Vec::<ExportEntry>::new();
        let mut defaults = PendingOptions::NFSD;
        for (position, &(words, start)) in lines.iter().enumerate() {
            let source = file.at(words[0].line);
            let mistake = match words.iter().find(|word| word.is_unclosed) {
                Some(word) => Some(file.at(word.line).diagnostic("a quote is not closed")),
                None => start.mistake(&words[0]).map(|why| source.diagnostic(why)),
            };
            let is_malformed = mistake.is_some();
            self.errors.extend(mistake);
            if let Some(entry) = entries.last_mut().filter(|_| start == SegmentStart::Client) {
                entry.is_malformed = true;
                defaults = defaults.invalidated();
                if let Some(last) = entry.clients.last_mut()
                    && words[0].bytes.starts_with(b"(")
                {
                    // The line starts with what were meant as the options of the last client.
                    last.options = None;
                }
                self.add_clients(entry, words, &mut defaults);
                continue;
            }
            defaults = PendingOptions::NFSD;
            if is_malformed {
                defaults = defaults.invalidated();
            }
            let mut entry = ExportEntry {
                source: source.clone(),
                location: self.locate(path_in(&words[0])),
                clients: Vec::new(),
                is_malformed,
            };
            // An unclosed quote in the path has swallowed the clients, so that word counts as a
            // client too.
            let clients = &words[usize::from(!words[0].is_unclosed)..];
            self.add_clients(&mut entry, clients, &mut defaults);
            if clients
                .last()
                .is_none_or(|word| word.bytes.starts_with(b"-"))
            {
                match lines.get(position + 1).map(|&(_, start)| start) {
                    None | Some(SegmentStart::Path) => {
                        self.add_client(&mut entry, "", defaults.clone(), source);
                    }
                    Some(SegmentStart::Client) => {}
                    // What follows may have been meant as its clients.
                    Some(SegmentStart::JoinedPath | SegmentStart::RelativePath) => {
                        entry.is_malformed = true;
                        self.add_client(&mut entry, "", defaults.invalidated(), source);
                    }
                }
            }
            entries.push(entry);
        }
        entries
    }

    /// Splits a logical line before each further path. Otherwise the clients of that path would be
    /// given the first one.
    fn split_at_paths<'w>(
        &self,
        words: &'w [Word],
    ) -> impl Iterator<Item = (&'w [Word], SegmentStart)> + use<'w> {
        let starts = [self.start(words)].into_iter();
        let starts = starts.chain(std::iter::repeat(SegmentStart::JoinedPath));
        words.chunk_by(|_, next| !is_path(next)).zip(starts)
    }

    /// Guesses what the first word of a logical line was meant to be.
    fn start(&self, words: &[Word]) -> SegmentStart {
        let word = &words[0];
        let text = String::from_utf8_lossy(&words[0].bytes);
        let has_options = |word: &Word| word.bytes.iter().skip(1).any(|&byte| byte == b'(');
        let could_go_on = word.is_indented || !text.contains('/') && words.iter().any(has_options);
        if text.starts_with('/') {
            SegmentStart::Path
        } else if text.contains(['(', ')'])
            || text.starts_with('-')
            || could_go_on && !is_directory(&path_in(word))
            || client::look_up(&text, self.resolver).is_ok_and(|hosts| !hosts.is_unresolved)
        {
            SegmentStart::Client
        } else {
            SegmentStart::RelativePath
        }
    }

    /// Adds `words` to `entry`. They are clients and `-OPTIONS` defaults, in any order.
    fn add_clients(
        &mut self,
        entry: &mut ExportEntry,
        mut words: &[Word],
        defaults: &mut PendingOptions,
    ) {
        while let [word, rest @ ..] = words {
            let source = entry.source.at(word.line);
            let mut text = String::from_utf8_lossy(&word.bytes).into_owned();
            words = rest;
            if word.is_unclosed {
                // The quote may have swallowed any clients, so the hosts are unknown.
                entry.clients.push(ClientSpec {
                    is_root: defaults.is_root || has_root_fsid(&text),
                    name: text,
                    source,
                    hosts: None,
                    options: None,
                    mount_point: None,
                });
                continue;
            }
            if let Some(list) = text.strip_prefix('-') {
                self.apply(entry, defaults, list, &source);
                self.add_joined_clients(entry, list, defaults, &source);
                continue;
            }
            if text.starts_with('/') {
                // This word could be a path after all, so leave out the clients that follow it.
                self.add_client(entry, &text, defaults.clone(), source);
                *defaults = defaults.invalidated();
                continue;
            }
            let mut own = defaults.clone();
            let (stray, rest) = words.split_at(count_stray_options(&text, words));
            words = rest;
            if !stray.is_empty() {
                let stray = stray
                    .iter()
                    .map(|word| String::from_utf8_lossy(&word.bytes));
                let stray = Vec::from_iter(stray).join(" ");
                let why = format!(
                    "{stray:?} is cut off from {text:?}; a list of options has no spaces, \
                     and is in parentheses"
                );
                self.reject(entry, &source, why);
                own = own.invalidated();
                own.is_root |= has_root_fsid(&stray);
            }
            self.add_client(entry, &text, own, source.clone());
            if let Some(open) = text.find('(') {
                self.add_joined_clients(entry, &text.split_off(open + 1), defaults, &source);
            }
        }
    }

    /// Leaves out the clients that a missing space has joined to a list of options, as in
    /// `node1(ro),node2(ro)`.
    fn add_joined_clients(
        &mut self,
        entry: &mut ExportEntry,
        list: &str,
        own: &PendingOptions,
        at: &SourceLine,
    ) {
        // A list that parses may have parentheses in the path of a mount point.
        if !entry.is_malformed {
            return;
        }
        let mut pieces = Vec::from_iter(list.split('('));
        let last = pieces
            .pop()
            .and_then(|piece| Some(piece.split_once(')')?.1));
        for piece in pieces.into_iter().chain(last) {
            let after_list = piece.split_once(')').map(|(_, names)| names);
            let names = after_list.or(piece.rsplit(',').next()).unwrap_or(piece);
            for name in names.split([',', ';', ')']).filter(|name| !name.is_empty()) {
                self.add_client(entry, name, own.invalidated(), at.clone());
            }
        }
    }

    /// Adds one client, whose `text` is `NAME` or `NAME(OPTIONS)`.
    fn add_client(
        &mut self,
        entry: &mut ExportEntry,
        text: &str,
        mut own: PendingOptions,
        source: SourceLine,
    ) {
        let (name, list) = text.split_once('(').unwrap_or((text, ")"));
        if (!list.ends_with(')') || name.contains(')')) && own.parsed.take().is_some() {
            let why = format!("{text:?} is not of the form NAME or NAME(OPTIONS)");
            self.reject(entry, &source, why);
        }
        self.apply(
            entry,
            &mut own,
            list.strip_suffix(')').unwrap_or(list),
            &source,
        );
        let path = entry.location.written.clone();
        if name.is_empty() && own.parsed.is_some() {
            self.warnings.push(source.diagnostic(match text {
                "" => format!("no client is named, so {path:?} is exported to every host"),
                _ => format!("no client comes right before {text:?}, so it is for every host"),
            }));
        }
        let name = if name.is_empty() { "*" } else { name };
        let hosts = self.look_up(name);
        let mut client = ClientSpec {
            name: name.to_owned(),
            source,
            hosts: hosts.clone().ok(),
            options: None,
            mount_point: None,
            is_root: own.is_root,
        };
        if let Some(parsed) = own.parsed {
            match (parsed.finish(), hosts) {
                (Err(why), _) => self.errors.push(client.source.diagnostic(why)),
                (Ok(options), hosts) => {
                    client.is_root = options.fsid == Some(0);
                    client.options = Some(options);
                    if let Err(why) = hosts {
                        entry.is_malformed |= !client.is_kerberos();
                        self.errors.push(client.source.diagnostic(why));
                    }
                }
            }
            client.mount_point = parsed.mount_point.map(|named| {
                let written = if named.as_os_str().is_empty() {
                    path
                } else {
                    named
                };
                self.locate(written)
            });
        }
        entry.clients.push(client);
    }

    fn apply(
        &mut self,
        entry: &mut ExportEntry,
        options: &mut PendingOptions,
        list: &str,
        source: &SourceLine,
    ) {
        options.is_root |= has_root_fsid(list);
        match options.parsed.as_mut().map(|parsed| parsed.apply(list)) {
            Some(Ok(warnings)) => {
                self.warnings
                    .extend(warnings.iter().map(|why| source.diagnostic(why)));
            }
            Some(Err(why)) => {
                options.parsed = None;
                self.reject(entry, source, why);
            }
            None => {}
        }
    }

    fn reject(&mut self, entry: &mut ExportEntry, source: &SourceLine, why: String) {
        entry.is_malformed = true;
        self.errors.push(source.diagnostic(why));
    }

    fn locate(&mut self, written: PathBuf) -> EntryPath {
        let known = self.locations.entry(written);
        known
            .or_insert_with_key(|written| EntryPath::resolve(written))
            .clone()
    }

    fn look_up(&mut self, name: &str) -> Result<ClientHosts, String> {
        let look_up = || client::look_up(name, self.resolver);
        let known = self.hosts.entry(name.to_owned());
        known.or_insert_with(look_up).clone()
    }
}

/// What a line starts with, after it has been split at each path.
#[derive(Clone, Copy, Eq, PartialEq)]
enum SegmentStart {
    Path,
    /// A path in the middle of a logical line.
    JoinedPath,
    /// A path with a wrong beginning, or a comment without its `#`.
    RelativePath,
    /// A client of the entry above, after a forgotten backslash.
    Client,
}

impl SegmentStart {
    /// The error message for a line that starts with `word` in this way, if that is a mistake.
    fn mistake(self, word: &Word) -> Option<String> {
        let word = Path::new(OsStr::from_bytes(&word.bytes));
        match self {
            Self::Path => None,
            Self::JoinedPath => Some(format!(
                "{word:?} is a second path; give it a line of its own, with no \\ before it"
            )),
            Self::RelativePath | Self::Client => Some(format!(
                "{word:?} is not an absolute path; to continue an entry, end the line before with \\"
            )),
        }
    }
}

/// Whether `word` is a path, as opposed to the `/24` of a network with a space in it.
fn is_path(word: &Word) -> bool {
    matches!(&word.bytes[..], [b'/', rest @ ..] if rest.contains(&b'/') && !rest.ends_with(b")"))
}

/// Counts the leading `words` that are options of `client`, cut off from it by a space.
fn count_stray_options(client: &str, words: &[Word]) -> usize {
    let is_plain = |word: &&Word| !word.is_unclosed && !word.bytes.contains(&b'(');
    let words = words.iter().take_while(is_plain);
    let mut words = words.map(|word| String::from_utf8_lossy(&word.bytes));
    let is_list = |word: &str| {
        let mut parsed = ParsedOptions::DEFAULT;
        parsed.apply(word.trim_end_matches(')')).is_ok()
    };
    if client.contains('(') && !client.contains(')') {
        // The list is still open, so it runs to the closing parenthesis, unless a client comes
        // first.
        let last = words.position(|word| word.ends_with(')'));
        return last.map_or(0, |position| position + 1);
    }
    // A word without any of these characters could be a host name.
    let is_stray = |word: &str| word.contains([',', '=', ')']) && is_list(word);
    words.take_while(|word| is_stray(word)).count()
}

fn has_root_fsid(text: &str) -> bool {
    let mut options = text.split([',', '(', ')', ' ', '\t']);
    options.any(|option| matches!(option, "fsid=0" | "fsid=root"))
}

/// The path that `word` is, or most likely stands for.
fn path_in(word: &Word) -> PathBuf {
    let path = |bytes: &[u8]| Path::new("/").join(OsStr::from_bytes(bytes));
    let bytes = &word.bytes[..];
    if word.is_unclosed {
        // The quote has swallowed the clients too. Take the longest prefix that ends at a space and
        // is a directory, or else the shortest.
        let len = bytes.len().min(PATH_BYTES_MAX);
        let ends = (0..len).filter(|&at| bytes[at].is_ascii_whitespace());
        let mut parts = ends.chain([bytes.len()]).map(|end| path(&bytes[..end]));
        let first = parts.next().unwrap_or_default();
        return parts.rfind(|part| is_directory(part)).unwrap_or(first);
    }
    // If the path does not start with a slash, either that is missing or something was typed before
    // it.
    match bytes.iter().position(|&byte| byte == b'/') {
        Some(slash @ 1..)
            if !is_directory(&path(bytes)) && is_directory(&path(&bytes[slash..])) =>
        {
            path(&bytes[slash..])
        }
        _ => path(bytes),
    }
}

const PATH_BYTES_MAX: usize = 4096;
