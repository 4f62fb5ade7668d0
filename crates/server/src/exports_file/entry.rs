//! One entry of an exports file: a path and its clients, as far as they can be made out.
//!
//! A mistake costs only the clients that it concerns. They stay in the entry, without options, so
//! that their hosts can be kept from what other clients get.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::directory::Location;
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
    /// `None` if the name makes no sense. A host that cannot be looked up has no addresses.
    pub(super) hosts: Option<Clients>,
    /// `None` if they do not parse, or cannot be honoured.
    pub(super) options: Option<Options>,
    /// What must be a mount point for the client to be served.
    pub(super) mount_point: Option<PathBuf>,
    /// Whether it has `fsid=0`, even among options that are wrong.
    pub(super) is_root: bool,
}

impl Client {
    pub(super) fn has_known_hosts(&self) -> bool {
        self.hosts.is_some() && !self.is_unresolved()
    }

    pub(super) fn is_unresolved(&self) -> bool {
        matches!(&self.hosts, Some(Clients::Host(addresses)) if addresses.is_empty())
    }

    /// Such a name stands for a security flavor, and not for hosts.
    pub(super) fn is_kerberos(&self) -> bool {
        self.name.starts_with("gss/")
    }
}

pub(super) struct Parser<'a> {
    resolver: &'a dyn Resolver,
    /// Each name is looked up once.
    hosts: HashMap<String, Result<Clients, String>>,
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

impl<'a> Parser<'a> {
    pub(super) fn new(resolver: &'a dyn Resolver) -> Self {
        Self {
            resolver,
            hosts: HashMap::new(),
            warnings: Vec::new(),
            errors: Vec::new(),
        }
    }

    /// Takes the words of each logical line of `file`.
    pub(super) fn parse(&mut self, file: &Place, lines: Vec<Vec<Word>>) -> Vec<Entry> {
        let mut entries: Vec<Entry> = Vec::new();
        for (position, words) in lines.iter().enumerate() {
            let (place, path) = (file.at(words[0].line), path_in(&words[0]));
            let mut defaults = Defaults {
                draft: Some(Draft::DEFAULT),
                is_root: false,
            };
            if let Some(word) = words.iter().find(|word| word.is_unclosed) {
                self.errors
                    .push(file.at(word.line).remark("a quote is not closed"));
                defaults.draft = None;
            } else if !path.is_absolute() {
                let why = "is no absolute path; to continue an entry, end the line before with \\";
                self.errors
                    .push(place.remark(format_args!("{path:?} {why}")));
                defaults.draft = None;
            }
            if let Some(entry) = entries.last_mut()
                && !path.is_absolute()
                && self.is_client(&words[0])
            {
                entry.is_malformed = true;
                self.add_clients(entry, words, &mut defaults);
                continue;
            }
            let mut entry = Entry {
                place: place.clone(),
                location: Location::resolve(&Path::new("/").join(path)),
                clients: Vec::new(),
                is_malformed: defaults.draft.is_none(),
            };
            self.add_clients(&mut entry, &words[1..], &mut defaults);
            // An open quote may have taken in any clients.
            let names_none = |word: &Word| word.is_unclosed || word.bytes.starts_with(b"-");
            if words[1..].last().is_none_or(names_none) {
                // Its clients may be on the next line, after a forgotten backslash.
                let next = lines.get(position + 1);
                if next.is_some_and(|words| !words[0].bytes.starts_with(b"/")) {
                    (entry.is_malformed, defaults.draft) = (true, None);
                }
                self.add_client(&mut entry, "", defaults, place);
            }
            entries.push(entry);
        }
        entries
    }

    fn is_client(&self, word: &Word) -> bool {
        let text = String::from_utf8_lossy(&word.bytes);
        text.contains('(')
            || text.starts_with('-')
            || client::parse(&text, self.resolver).is_ok_and(|it| it != Clients::Host(Vec::new()))
    }

    /// Default options and clients, in any order.
    fn add_clients(&mut self, entry: &mut Entry, words: &[Word], defaults: &mut Defaults) {
        // The words up to here are the rest of a list with spaces in it, and name no client.
        let mut list_end = 0;
        for (position, word) in words.iter().enumerate() {
            if position < list_end {
                continue;
            }
            let text = String::from_utf8_lossy(&word.bytes);
            let place = entry.place.at(word.line);
            if text.contains('(') && !text.contains(')') {
                list_end = position + 1 + rest_of_list(&words[position + 1..]);
            }
            match text.strip_prefix('-') {
                Some(list) => self.apply(entry, defaults, list, &place),
                None => self.add_client(entry, &text, defaults.clone(), place),
            }
        }
    }

    /// `NAME` or `NAME(OPTIONS)`.
    fn add_client(&mut self, entry: &mut Entry, text: &str, mut own: Defaults, place: Place) {
        let (name, list) = text.split_once('(').unwrap_or((text, ")"));
        if !list.ends_with(')') && own.draft.take().is_some() {
            let why = format!("{text:?} does not end with \")\"; a list of options has no spaces");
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
        let hosts = self.look_up(name, &place);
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
            let or_own = |it: PathBuf| if it.as_os_str().is_empty() { path } else { it };
            client.mount_point = draft.mount_point.map(or_own);
        }
        entry.clients.push(client);
    }

    fn apply(&mut self, entry: &mut Entry, options: &mut Defaults, list: &str, place: &Place) {
        options.is_root |= list
            .split(',')
            .any(|it| matches!(it, "fsid=0" | "fsid=root"));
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

    fn look_up(&mut self, name: &str, place: &Place) -> Result<Clients, String> {
        let parse = || {
            let clients = client::parse(name, self.resolver)?;
            if matches!(&clients, Clients::Netgroup(it) if self.resolver.netgroup(it).is_err()) {
                let why = format!("the netgroup {name:?} cannot be found");
                self.warnings.push(place.remark(why));
            }
            Ok(clients)
        };
        let known = self.hosts.entry(name.to_owned());
        known.or_insert_with(parse).clone()
    }
}

/// How many of `words` it takes to close a list of options; 0 if they do not.
fn rest_of_list(words: &[Word]) -> usize {
    let mut words = words.iter().take_while(|word| !word.bytes.contains(&b'('));
    let last = words.position(|word| word.bytes.contains(&b')'));
    last.map_or(0, |position| position + 1)
}

/// A quote that is not closed takes in the clients too. The path is then the longest part that
/// exists, or else the first.
fn path_in(word: &Word) -> &Path {
    let part = |len| Path::new(OsStr::from_bytes(&word.bytes[..len]));
    let whole = part(word.bytes.len());
    if !word.is_unclosed {
        return whole;
    }
    let len = word.bytes.len().min(PATH_BYTES_MAX);
    let parts = (0..len).filter(|&it| word.bytes[it].is_ascii_whitespace());
    let mut parts = parts.map(part).chain([whole]);
    let first = parts.next().unwrap_or(whole);
    parts.rfind(|it| it.is_dir()).unwrap_or(first)
}

const PATH_BYTES_MAX: usize = 4096;
