//! Checks that the Markdown files refer only to files and headings that exist.
//!
//! This uses only `std`, so `rustc --edition 2024 --test tests/docs/main.rs` builds it in a moment.
//! Run the result from the top of the repository.

use std::fs;
use std::path::{Path, PathBuf};

#[test]
fn every_relative_link_leads_to_a_file_and_a_heading() {
    let mut broken = Vec::new();
    for page in pages() {
        for target in link_targets(&read(&page)) {
            if !target.contains("://") && !leads_somewhere(&page, &target) {
                broken.push(format!("{}: {target}", page.display()));
            }
        }
    }
    assert!(broken.is_empty(), "broken links:\n{}", broken.join("\n"));
}

#[test]
fn every_path_in_the_pages_for_contributors_exists() {
    let mut missing = Vec::new();
    let mut pages = markdown_below(Path::new("docs/internals"));
    pages.push("CONTRIBUTING.md".into());
    for page in pages {
        for path in repository_paths(&read(&page)) {
            if !Path::new(&path).exists() {
                missing.push(format!("{}: {path}", page.display()));
            }
        }
    }
    assert!(missing.is_empty(), "missing paths:\n{}", missing.join("\n"));
}

#[test]
fn the_index_links_to_every_page_of_the_manual() {
    let targets = link_targets(&read(Path::new("docs/README.md")));
    for page in markdown_below(Path::new("docs")) {
        let name = page.strip_prefix("docs").unwrap().to_str().unwrap();
        let is_listed = targets.iter().any(|target| target == name);
        assert!(is_listed || name == "README.md", "the index lacks {name}");
    }
}

#[test]
fn links_paths_and_headings_are_found_outside_code_blocks_only() {
    let text = "# The `a_b` page's top\n\
        See [one](x.md#y), `f[0](no)`, `src/a.rs`, `lib.rs`, `/etc/exports` and `lab/test x`.\n\
        ```sh\n# no heading\n[no](link) `no/path`\n```\n\
        ## The a_b pages top\n";
    assert_eq!(link_targets(text), ["x.md#y"]);
    assert_eq!(repository_paths(text), ["src/a.rs", "lib.rs", "lab/test"]);
    assert_eq!(anchors(text), ["the-a_b-pages-top", "the-a_b-pages-top-1"]);
}

/// The Markdown files at the top of the repository, and those of the manual.
fn pages() -> Vec<PathBuf> {
    let mut pages = markdown_below(Path::new("docs"));
    pages.extend(entries(Path::new(".")).filter(|path| is_markdown(path)));
    pages
}

fn markdown_below(directory: &Path) -> Vec<PathBuf> {
    let mut pages = Vec::new();
    for path in entries(directory) {
        if path.is_dir() {
            pages.extend(markdown_below(&path));
        } else if is_markdown(&path) {
            pages.push(path);
        }
    }
    pages
}

fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(directory).unwrap();
    entries.map(|entry| entry.unwrap().path())
}

fn is_markdown(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "md")
}

fn read(page: &Path) -> String {
    fs::read_to_string(page).unwrap_or_else(|error| panic!("{}: {error}", page.display()))
}

fn leads_somewhere(page: &Path, target: &str) -> bool {
    let (file, anchor) = target.split_once('#').unwrap_or((target, ""));
    let file = if file.is_empty() {
        page.to_owned()
    } else {
        page.parent().unwrap().join(file)
    };
    file.exists() && (anchor.is_empty() || anchors(&read(&file)).iter().any(|it| it == anchor))
}

/// The target of each `[text](target)` that is not in code.
fn link_targets(markdown: &str) -> Vec<String> {
    let without_code: String = prose(markdown).split('`').step_by(2).collect();
    let after_openings = without_code.split("](").skip(1);
    after_openings
        .map(|rest| rest.split(')').next().unwrap().to_owned())
        .collect()
}

/// The first word of each code span, if it looks like a path from the top of the repository.
///
/// A bare name such as `lib.rs` counts too, so that pages have to spell out whole paths.
fn repository_paths(markdown: &str) -> Vec<String> {
    let is_path = |word: &&str| {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "/._-".contains(c);
        let names_a_file = word.contains('/') || word.ends_with(".rs");
        names_a_file && word.chars().all(is_plain) && !word.starts_with('/')
    };
    let prose = prose(markdown);
    let spans = prose.split('`').skip(1).step_by(2);
    let first_words = spans.filter_map(|span| span.split_whitespace().next());
    first_words.filter(is_path).map(str::to_owned).collect()
}

/// The anchor of each heading, as GitHub makes it.
fn anchors(markdown: &str) -> Vec<String> {
    let mut anchors = Vec::new();
    for line in prose(markdown).lines() {
        let Some((marks, heading)) = line.split_once(' ') else {
            continue;
        };
        if marks.is_empty() || marks.chars().any(|c| c != '#') {
            continue;
        }
        let mut name = heading.to_lowercase().replace(' ', "-");
        name.retain(|c| c.is_alphanumeric() || c == '-' || c == '_');
        // A heading that is repeated gets a number.
        let mut anchor = name.clone();
        let mut repeats = 0;
        while anchors.contains(&anchor) {
            repeats += 1;
            anchor = format!("{name}-{repeats}");
        }
        anchors.push(anchor);
    }
    anchors
}

/// The text without its fenced code blocks.
fn prose(markdown: &str) -> String {
    markdown.split("```").step_by(2).collect()
}
