//! One entry of an exports file: a path and its clients, as far as they can be made out.
//!
//! A mistake costs only the clients that it concerns. They stay in the entry, without options, so
//! that their hosts can be kept from what other clients get.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::client::Hosts;
use super::directory::{Location, is_directory};
use super::lexer::Word;
use super::options::Draft;
use super::{Place, Remark, client};
use crate::policy::{Clients, Options, Resolver};

#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub(super) place: Place,
    pub(super) location: Location,
    pub(super) clients: Vec<Client>,
    /// Whether any of it does not parse.
    pub(super) is_malformed: bool,
}

#[derive(Clone, Debug)]
pub(super) struct Client {
    pub(super) name: String,
    pub(super) place: Place,
    /// `None` if the name makes no sense.
    pub(super) hosts: Option<Hosts>,
    /// `None` if they do not parse, or cannot be honoured.
    pub(super) options: Option<Options>,
    /// What must be a mount point for the client to be served.
    pub(super) mount_point: Option<Location>,
    /// Whether it has `fsid=0`, even among options that are wrong.
    pub(super) is_root: bool,
}

impl Client {
    pub(super) fn known_hosts(&self) -> Option<&Clients> {
        let hosts = self.hosts.as_ref().filter(|it| !it.is_unresolved)?;
        Some(&hosts.clients)
    }

    pub(super) fn is_unresolved(&self) -> bool {
        self.hosts.as_ref().is_some_and(|it| it.is_unresolved)
    }

    /// Its place in the order of matching. A name that makes no sense could be a single host's.
    pub(super) fn rank(&self) -> u8 {
        self.hosts.as_ref().map_or(0, |it| it.clients.rank())
    }

    /// Such a name stands for a security flavor, and not for hosts.
    pub(super) fn is_kerberos(&self) -> bool {
        self.name.starts_with("gss/")
    }
}

pub(super) struct Parser<'a> {
    resolver: &'a dyn Resolver,
    /// Each name is looked up once.
    hosts: HashMap<String, Result<Hosts, String>>,
    /// So is each path.
    locations: HashMap<PathBuf, Location>,
    pub(super) warnings: Vec<Remark>,
    pub(super) errors: Vec<Remark>,
}

/// The options that the rest of an entry starts from.
#[derive(Clone)]
struct Defaults {
    /// `None` after a mistake.
    draft: Option<Draft>,
    is_root: bool,
}

impl Defaults {
    const NFSD: Self = Self {
        draft: Some(Draft::DEFAULT),
        is_root: false,
    };

    /// The same for a client whose own options cannot be made out.
    fn broken(&self) -> Self {
        Self {
            draft: None,
            is_root: self.is_root,
        }
    }
}

impl<'a> Parser<'a> {
    pub(super) fn new(resolver: &'a dyn Resolver) -> Self {
        Self {
            resolver,
            hosts: HashMap::new(),
            locations: HashMap::new(),
            warnings: Vec::new(),
            errors: Vec::new(),
        }
    }

    /// Takes the words of each logical line of `file`.
    pub(super) fn parse(&mut self, file: &Place, lines: &[Vec<Word>]) -> Vec<Entry> {
        let lines = Vec::from_iter(lines.iter().flat_map(|words| self.cut(words)));
        let paths = lines.iter().filter(|(_, start)| *start != Start::Client);
        let paths = paths.map(|(words, _)| path_in(&words[0]));
        self.locations.extend(Location::resolve_all(paths));
        let (mut entries, mut defaults) = (Vec::<Entry>::new(), Defaults::NFSD);
        for (position, &(words, start)) in lines.iter().enumerate() {
            let place = file.at(words[0].line);
            let mistake = match words.iter().find(|word| word.is_unclosed) {
                Some(word) => Some(file.at(word.line).remark("a quote is not closed")),
                None => start.mistake(&words[0]).map(|why| place.remark(why)),
            };
            let is_malformed = mistake.is_some();
            self.errors.extend(mistake);
            if let Some(entry) = entries.last_mut().filter(|_| start == Start::Client) {
                (entry.is_malformed, defaults) = (true, defaults.broken());
                if let Some(last) = entry.clients.last_mut()
                    && words[0].bytes.starts_with(b"(")
                {
                    // These are its options.
                    last.options = None;
                }
                self.add_clients(entry, words, &mut defaults);
                continue;
            }
            defaults = Defaults::NFSD;
            defaults.draft.take_if(|_| is_malformed);
            let mut entry = Entry {
                place: place.clone(),
                location: self.locate(path_in(&words[0])),
                clients: Vec::new(),
                is_malformed,
            };
            // An open quote in the path has taken in the clients.
            let clients = &words[usize::from(!words[0].is_unclosed)..];
            self.add_clients(&mut entry, clients, &mut defaults);
            if clients.last().is_none_or(|it| it.bytes.starts_with(b"-")) {
                match lines.get(position + 1).map(|&(_, start)| start) {
                    None | Some(Start::Path) => {
                        self.add_client(&mut entry, "", defaults.clone(), place);
                    }
                    Some(Start::Client) => {}
                    // What follows may have been meant as its clients.
                    Some(Start::JoinedPath | Start::RelativePath) => {
                        entry.is_malformed = true;
                        self.add_client(&mut entry, "", defaults.broken(), place);
                    }
                }
            }
            entries.push(entry);
        }
        entries
    }

    /// Cuts a logical line before each further path, or its clients would get the first one.
    fn cut<'w>(&self, words: &'w [Word]) -> impl Iterator<Item = (&'w [Word], Start)> + use<'w> {
        let starts = [self.start(words)].into_iter();
        let starts = starts.chain(std::iter::repeat(Start::JoinedPath));
        words.chunk_by(|_, next| !is_path(next)).zip(starts)
    }

    fn start(&self, words: &[Word]) -> Start {
        let (word, text) = (&words[0], String::from_utf8_lossy(&words[0].bytes));
        let has_options = |word: &Word| word.bytes.iter().skip(1).any(|&it| it == b'(');
        let could_go_on = word.is_indented || !text.contains('/') && words.iter().any(has_options);
        if text.starts_with('/') {
            Start::Path
        } else if text.contains(['(', ')'])
            || text.starts_with('-')
            || could_go_on && !is_directory(&path_in(word))
            || client::look_up(&text, self.resolver).is_ok_and(|it| !it.is_unresolved)
        {
            Start::Client
        } else {
            Start::RelativePath
        }
    }

    /// Default options and clients, in any order.
    fn add_clients(&mut self, entry: &mut Entry, mut words: &[Word], defaults: &mut Defaults) {
        while let [word, rest @ ..] = words {
            let place = entry.place.at(word.line);
            let mut text = String::from_utf8_lossy(&word.bytes).into_owned();
            words = rest;
            if word.is_unclosed {
                // The quote may have taken in any clients.
                entry.clients.push(Client {
                    is_root: defaults.is_root || has_root_fsid(&text),
                    name: text,
                    place,
                    hosts: None,
                    options: None,
                    mount_point: None,
                });
                continue;
            }
            if let Some(list) = text.strip_prefix('-') {
                self.apply(entry, defaults, list, &place);
                self.add_joined_clients(entry, list, defaults, &place);
                continue;
            }
            if text.starts_with('/') {
                // It could be a path after all, whose clients follow.
                self.add_client(entry, &text, defaults.clone(), place);
                *defaults = defaults.broken();
                continue;
            }
            let mut own = defaults.clone();
            let stray;
            (stray, words) = words.split_at(stray_options(&text, words));
            if !stray.is_empty() {
                let stray = stray.iter().map(|it| String::from_utf8_lossy(&it.bytes));
                let stray = Vec::from_iter(stray).join(" ");
                let why = format!(
                    "{stray:?} is cut off from {text:?}; a list of options has no spaces, \
                     and is in parentheses"
                );
                self.reject(entry, &place, why);
                own = own.broken();
                own.is_root |= has_root_fsid(&stray);
            }
            self.add_client(entry, &text, own, place.clone());
            if let Some(open) = text.find('(') {
                self.add_joined_clients(entry, &text.split_off(open + 1), defaults, &place);
            }
        }
    }

    /// Leaves out the clients that a list of options has taken in for want of a space, as in
    /// `node1(ro),node2(ro)`.
    fn add_joined_clients(&mut self, entry: &mut Entry, list: &str, own: &Defaults, at: &Place) {
        // A list that parses may have parentheses in the path of a mount point.
        if !entry.is_malformed {
            return;
        }
        let mut pieces = Vec::from_iter(list.split('('));
        let last = pieces.pop().and_then(|it| Some(it.split_once(')')?.1));
        for piece in pieces.into_iter().chain(last) {
            let after_list = piece.split_once(')').map(|(_, names)| names);
            let names = after_list.or(piece.rsplit(',').next()).unwrap_or(piece);
            for name in names.split([',', ';', ')']).filter(|it| !it.is_empty()) {
                self.add_client(entry, name, own.broken(), at.clone());
            }
        }
    }

    /// `NAME` or `NAME(OPTIONS)`.
    fn add_client(&mut self, entry: &mut Entry, text: &str, mut own: Defaults, place: Place) {
        let (name, list) = text.split_once('(').unwrap_or((text, ")"));
        if (!list.ends_with(')') || name.contains(')')) && own.draft.take().is_some() {
            let why = format!("{text:?} is not of the form NAME or NAME(OPTIONS)");
            self.reject(entry, &place, why);
        }
        self.apply(
            entry,
            &mut own,
            list.strip_suffix(')').unwrap_or(list),
            &place,
        );
        let path = entry.location.written.clone();
        if name.is_empty() && own.draft.is_some() {
            self.warnings.push(place.remark(match text {
                "" => format!("no client is named, so {path:?} is exported to every host"),
                _ => format!("no client comes right before {text:?}, so it is for every host"),
            }));
        }
        let name = if name.is_empty() { "*" } else { name };
        let hosts = self.look_up(name);
        let mut client = Client {
            name: name.to_owned(),
            place,
            hosts: hosts.clone().ok(),
            options: None,
            mount_point: None,
            is_root: own.is_root,
        };
        if let Some(draft) = own.draft {
            match (draft.finish(), hosts) {
                (Err(why), _) => self.errors.push(client.place.remark(why)),
                (Ok(options), hosts) => {
                    client.is_root = options.fsid == Some(0);
                    client.options = Some(options);
                    if let Err(why) = hosts {
                        entry.is_malformed |= !client.is_kerberos();
                        self.errors.push(client.place.remark(why));
                    }
                }
            }
            client.mount_point = draft.mount_point.map(|it| {
                let written = if it.as_os_str().is_empty() { path } else { it };
                self.locate(written)
            });
        }
        entry.clients.push(client);
    }

    fn apply(&mut self, entry: &mut Entry, options: &mut Defaults, list: &str, place: &Place) {
        options.is_root |= has_root_fsid(list);
        match options.draft.as_mut().map(|draft| draft.apply(list)) {
            Some(Ok(warnings)) => {
                self.warnings
                    .extend(warnings.iter().map(|why| place.remark(why)));
            }
            Some(Err(why)) => {
                options.draft = None;
                self.reject(entry, place, why);
            }
            None => {}
        }
    }

    fn reject(&mut self, entry: &mut Entry, place: &Place, why: String) {
        entry.is_malformed = true;
        self.errors.push(place.remark(why));
    }

    fn locate(&mut self, written: PathBuf) -> Location {
        let known = self.locations.entry(written);
        known.or_insert_with_key(|it| Location::resolve(it)).clone()
    }

    fn look_up(&mut self, name: &str) -> Result<Hosts, String> {
        let look_up = || client::look_up(name, self.resolver);
        let known = self.hosts.entry(name.to_owned());
        known.or_insert_with(look_up).clone()
    }
}

/// What a run of words starts with.
#[derive(Clone, Copy, Eq, PartialEq)]
enum Start {
    Path,
    /// A path in the middle of a logical line.
    JoinedPath,
    /// A path with a wrong beginning, or a comment without its `#`.
    RelativePath,
    /// A client of the entry above, after a forgotten backslash.
    Client,
}

impl Start {
    fn mistake(self, word: &Word) -> Option<String> {
        let word = Path::new(OsStr::from_bytes(&word.bytes));
        match self {
            Self::Path => None,
            Self::JoinedPath => Some(format!(
                "{word:?} is a second path; give it a line of its own, with no \\ before it"
            )),
            Self::RelativePath | Self::Client => Some(format!(
                "{word:?} is no absolute path; to continue an entry, end the line before with \\"
            )),
        }
    }
}

/// Whether `word` is a path, as opposed to the `/24` of a network with a space in it.
fn is_path(word: &Word) -> bool {
    matches!(&word.bytes[..], [b'/', rest @ ..] if rest.contains(&b'/') && !rest.ends_with(b")"))
}

/// How many of `words` are options of `client` that a space has cut off.
fn stray_options(client: &str, words: &[Word]) -> usize {
    let is_plain = |word: &&Word| !word.is_unclosed && !word.bytes.contains(&b'(');
    let words = words.iter().take_while(is_plain);
    let mut words = words.map(|word| String::from_utf8_lossy(&word.bytes));
    let is_list = |word: &str| {
        let mut draft = Draft::DEFAULT;
        draft.apply(word.trim_end_matches(')')).is_ok()
    };
    if client.contains('(') && !client.contains(')') {
        // Up to the end of the list, unless a client comes first.
        let last = words.position(|word| word.ends_with(')'));
        return last.map_or(0, |position| position + 1);
    }
    // A single word without these signs could be a host.
    let is_stray = |word: &str| word.contains([',', '=', ')']) && is_list(word);
    words.take_while(|word| is_stray(word)).count()
}

fn has_root_fsid(text: &str) -> bool {
    let mut options = text.split([',', '(', ')', ' ', '\t']);
    options.any(|it| matches!(it, "fsid=0" | "fsid=root"))
}

/// The path that `word` is, or most likely stands for.
fn path_in(word: &Word) -> PathBuf {
    let path = |bytes: &[u8]| Path::new("/").join(OsStr::from_bytes(bytes));
    let bytes = &word.bytes[..];
    if word.is_unclosed {
        // The quote takes in the clients too. The path is the longest part that exists, or the first.
        let len = bytes.len().min(PATH_BYTES_MAX);
        let ends = (0..len).filter(|&it| bytes[it].is_ascii_whitespace());
        let mut parts = ends.chain([bytes.len()]).map(|end| path(&bytes[..end]));
        let first = parts.next().unwrap_or_default();
        return parts.rfind(|it| is_directory(it)).unwrap_or(first);
    }
    // Either the first slash is missing, or something stands before it.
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
