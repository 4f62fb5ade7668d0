//! Finding the runs of data in a file with holes, many at a time.
//!
//! A search finds one run and then looks for the next from its end, so on a server each run costs
//! two round trips. Most files have a run or two, and one search is enough. For any other, the rest
//! of the file is cut into windows that should hold a few runs each, and those are searched at once,
//! ahead of the copy.

use std::collections::VecDeque;
use std::ops::Range;

use super::side::Reader;
use crate::Result;
use crate::task::Task;

pub(super) struct Extents<R> {
    reader: R,
    end: u64,
    /// The runs that have been found and not yet passed, in order.
    runs: VecDeque<Range<u64>>,
    /// All the runs before this offset have been found.
    known: u64,
    /// The searches of consecutive windows, each with the end of its window.
    searches: VecDeque<(u64, Task<Result<Found>>)>,
    /// The length of the next window. It is `None` until the first search has ended.
    window_bytes: Option<u64>,
}

/// What a search found.
struct Found {
    runs: Vec<Range<u64>>,
    /// The offset that it got to, which may be short of its window's end or beyond it.
    reached: u64,
}

impl<R: Reader> Extents<R> {
    /// The runs in `range`. Unless the file `may_have_holes`, it is all one run.
    pub(super) fn new(reader: &R, range: Range<u64>, may_have_holes: bool) -> Self {
        let mut this = Self {
            reader: reader.clone(),
            end: range.end,
            runs: VecDeque::new(),
            known: range.start,
            searches: VecDeque::new(),
            window_bytes: None,
        };
        if !may_have_holes {
            this.known = range.end;
            this.runs.push_back(range);
        }
        this
    }

    /// The first run of data in `range`. Each range must start no earlier than the one before.
    pub(super) async fn first_in(&mut self, range: Range<u64>) -> Result<Option<Range<u64>>> {
        loop {
            while self.runs.pop_front_if(|it| it.end <= range.start).is_some() {}
            if let Some(run) = self.runs.front() {
                let run = run.start.max(range.start)..run.end.min(range.end);
                return Ok(Some(run).filter(|run| !run.is_empty()));
            }
            if self.known >= range.end {
                return Ok(None);
            }
            self.finish_search().await?;
        }
    }

    async fn finish_search(&mut self) -> Result<()> {
        self.start_searches();
        let (window_end, search) = self.searches.pop_front().expect("the end is not reached");
        let Found { runs, reached } = search.await?;
        if reached < window_end
            && let [first, .., last] = &runs[..]
        {
            // The runs lie closer together here than the windows were made for.
            let per_run = (last.start - first.start) / (runs.len() as u64 - 1);
            self.window_bytes = Some(per_run.saturating_mul(RUNS_EXPECTED).max(WINDOW_BYTES_MIN));
            self.searches.clear();
        } else if runs.len() < 2 {
            self.window_bytes = self.window_bytes.map(|it| it.saturating_add(it / 32));
        }
        self.runs.extend(runs);
        self.known = self.known.max(reached);
        while self
            .searches
            .pop_front_if(|(end, _)| *end <= reached)
            .is_some()
        {}
        self.start_searches();
        Ok(())
    }

    fn start_searches(&mut self) {
        let last_end = self.searches.back().map_or(0, |(end, _)| *end);
        let mut start = self.known.max(last_end);
        while start < self.end && self.searches.len() < SEARCHES_MAX {
            let (len, runs_max) = match self.window_bytes {
                Some(len) => (len, RUNS_MAX),
                None => (u64::MAX, FIRST_RUNS_MAX),
            };
            let end = start.saturating_add(len).min(self.end);
            let search = search(self.reader.clone(), start..end, runs_max);
            self.searches.push_back((end, Task::spawn(search)));
            start = end;
        }
    }
}

async fn search(reader: impl Reader, window: Range<u64>, runs_max: usize) -> Result<Found> {
    let mut runs = Vec::new();
    let mut reached = window.start;
    while reached < window.end && runs.len() < runs_max {
        match reader.next_data(reached).await? {
            Some(run) => {
                reached = run.end;
                runs.push(run);
            }
            None => reached = u64::MAX,
        }
    }
    Ok(Found { runs, reached })
}

const SEARCHES_MAX: usize = 128;
const FIRST_RUNS_MAX: usize = 2;
const RUNS_EXPECTED: u64 = 2;
const RUNS_MAX: usize = 16;
const WINDOW_BYTES_MIN: u64 = 16 << 10;
