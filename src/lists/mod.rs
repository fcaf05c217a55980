//! Reads a list of URLs or jobs as people really have them, in constant memory.

mod cells;
mod entry;
mod gzip;
mod jobs;
mod lines;
pub(crate) mod read_ahead;
mod table;
#[cfg(test)]
mod tests;
mod text;
mod urls;
mod xml;

use std::io::Read;

use anyhow::{Result, bail};

use entry::Sink;
pub(crate) use entry::{Entry, Item};
pub(crate) use lines::{Line, Lines};
use table::Table;
use text::Text;

/// How much of a list's start is looked at to tell its form.
const SAMPLE_LINES: usize = 50;
const SAMPLE_BYTES: usize = 1 << 20;

/// What the user says about a list. The rest is worked out from its first lines.
#[derive(Default)]
pub(crate) struct Layout {
    /// The heading, or the number from 1, of the column that holds the URLs.
    pub column: Option<String>,
    /// Each line is taken as it is written.
    pub plain: bool,
}

/// Hands each entry to `sink`. An error is about the whole list, and ends it.
pub(crate) fn read(
    mut lines: Lines<impl Read>,
    layout: &Layout,
    mut sink: impl FnMut(Entry) -> Result<()>,
) -> Result<()> {
    if layout.plain {
        let as_written = |line: &Line| Ok(Item::Url(line.legible(line.trimmed())?.to_owned()));
        return each_line(lines, &mut sink, as_written);
    }
    let column = layout.column.as_deref().map(str::trim);
    let (mut sample, start_of_xml) = sample(&mut lines, column)?;
    let first = sample.iter().find(|line| !line.is_comment()).map_or("", Line::trimmed);
    if first.contains('\0') {
        bail!(
            "this is not text in UTF-8; save it as CSV or text in UTF-8, and unpack all but gzip"
        );
    }
    if first == "{" || is_array(first) {
        bail!("this is one JSON document; write a job per line, as `jq -c '.[]'` does to an array");
    }
    // Below a stray first line, jobs would pass for a table or for URLs.
    let has_jobs = || sample.iter().any(|line| jobs::item(line).is_ok());
    if first.starts_with('{') || (!is_lone_url(first) && column.is_none() && has_jobs()) {
        lines.put_back(sample.into_iter().chain(start_of_xml).collect());
        return each_line(lines, &mut sink, jobs::item);
    }
    let table = match column.unwrap_or("url") {
        // `--column 2` is a number even if some cell says "2".
        number if number.parse::<usize>().is_ok() => None,
        heading => Table::with_heading(&sample, heading)?,
    };
    let table = match (table, start_of_xml) {
        (Some(table), row) => {
            sample.extend(row);
            Some(table)
        }
        (None, Some(start)) => {
            sample.iter().try_for_each(|it| xml::report_outside(&it.text, it.number, &mut sink))?;
            let number = start.number;
            return xml::read(lines.into_bytes_from(start), number, &mut sink);
        }
        (None, None) => Table::by_shape(&sample, column)?,
    };
    if let Some(table) = table {
        return table.read(sample, lines, &mut sink);
    }
    let mut text = Text::new(&sample);
    lines.put_back(sample);
    each_line(lines, &mut sink, |line| text.item(line))
}

/// The first lines that are not blank, and apart from them the line at which XML begins, if any.
fn sample(lines: &mut Lines<impl Read>, column: Option<&str>) -> Result<(Vec<Line>, Option<Line>)> {
    let (mut sample, mut bytes, mut shows_form) = (Vec::new(), 0, false);
    let mut is_in_cell = false;
    while let Some(line) = lines.next()? {
        let text = line.trimmed();
        if text.is_empty() || (line.is_comment() && !is_in_cell && !table::may_be_row(&line)) {
            continue;
        } else if !line.is_comment() && xml::begins_in(&line, sample.is_empty()) {
            return Ok((sample, Some(line)));
        }
        shows_form |=
            sample.is_empty() && (text.starts_with('{') || (is_lone_url(text) && column.is_none()));
        is_in_cell ^= table::has_odd_quotes(&line);
        bytes += line.text.len();
        sample.push(line);
        // Where the first line shows the form, a slow pipe's first job must not wait for more.
        let may_stop = shows_form && !lines.has_line_ready();
        if may_stop || sample.len() == SAMPLE_LINES || bytes >= SAMPLE_BYTES {
            break;
        }
    }
    Ok((sample, None))
}

fn each_line(
    mut lines: Lines<impl Read>,
    sink: Sink<'_>,
    mut parse: impl FnMut(&Line) -> Result<Item, String>,
) -> Result<()> {
    while let Some(line) = lines.next()? {
        if !line.trimmed().is_empty() && !line.is_comment() {
            sink(Entry { line: line.number, item: parse(&line) })?;
        }
    }
    Ok(())
}

/// Whether a line is one URL, and cannot be a title or a row.
fn is_lone_url(text: &str) -> bool {
    (urls::is_address(text) || urls::is_id(text)) && !text.contains([' ', '\t', ',', ';', '|'])
}

fn is_array(line: &str) -> bool {
    let inside = line.strip_prefix('[').map(str::trim_start);
    inside.is_some_and(|inside| inside.is_empty() || inside.starts_with(['{', '"', ']']))
}
