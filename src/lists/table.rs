//! CSV and its kin: finds the column of URLs, and reads it.

use std::io::Read;

use anyhow::{Result, bail};
use tracing::info;

use super::{
    cells::{Cells, NO_SEPARATOR, Splitter},
    entry::{Entry, Item, Sink},
    lines::{LINE_BYTES, Line, Lines},
    text::are_whole_addresses,
    urls::{UrlCheck, is_address, is_id},
};
use crate::protocol::clip;

const SEPARATORS: [u8; 4] = *b",;\t|";
/// How many lines a quoted cell may span before its quote is taken for a stray one.
const ROW_LINES: usize = 1_000;

pub(super) struct Table {
    splitter: Splitter,
    column: usize,
    width: usize,
    /// The column's heading, which comes again where files were joined.
    heading: Option<String>,
    /// The number of the last line that is a title or the heading, or 0.
    rows_after: u64,
}

impl Table {
    /// The table whose line of headings is in `sample`, and has `heading`.
    pub fn with_heading(sample: &[Line], heading: &str) -> Result<Option<Table>> {
        let wanted = heading.to_lowercase();
        let is_wanted = |cell: &str| cell.to_lowercase() == wanted;
        let mut splitters = SEPARATORS.map(Splitter::new);
        for (index, line) in sample.iter().enumerate() {
            let readings = splitters.iter_mut().zip(SEPARATORS);
            let readings = readings.filter_map(|(it, by)| Some((by, it.split(&line.text)?)));
            // A cell of data can say "url" too.
            let readings = readings.filter(|(_, it)| it.iter().any(is_wanted) && !has_url(it));
            let Some((separator, cells)) = readings.max_by_key(|(_, cells)| cells.len()) else {
                continue;
            };
            if line.is_comment() && !(may_be_row(line) && are_rows(&sample[index + 1..], separator))
            {
                continue;
            }
            if cells.iter().filter(|cell| is_wanted(cell)).count() > 1 {
                let number = line.number;
                bail!("line {number} has several columns `{heading}`; choose with --column NUMBER");
            }
            return Ok(Some(Table {
                splitter: Splitter::new(if cells.len() == 1 { NO_SEPARATOR } else { separator }),
                column: cells.iter().position(is_wanted).unwrap_or_default(),
                width: cells.len(),
                heading: Some(heading.to_owned()),
                rows_after: line.number,
            }));
        }
        Ok(None)
    }

    /// For a `sample` that lacks the wanted heading: the table in which `column` is a number, or
    /// `None` for plain text. Any other table is refused.
    pub fn by_shape(sample: &[Line], column: Option<&str>) -> Result<Option<Table>> {
        let name = column.unwrap_or("url");
        let number = name.parse::<usize>().ok().and_then(|number| number.checked_sub(1));
        let is_table = |shape: &Shape| {
            // One line with a comma in it is no table, but no URL has a tab.
            let is_usual = shape.lines * 2 > sample.len() && (shape.lines > 1 || shape.has_tabs);
            column.is_some() || (is_usual && !are_whole_addresses(sample, shape.separator.into()))
        };
        let Some(Shape { separator, width, .. }) = Shape::commonest(sample).filter(is_table) else {
            if column.is_some() && number != Some(0) && !sample.is_empty() {
                bail!("there is no column `{name}`, since this is no table; leave out --column");
            }
            return Ok(None);
        };
        let mut splitter = Splitter::new(separator);
        let rows =
            sample.iter().filter_map(|line| Some((line.number, splitter.split(&line.text)?)));
        let rows: Vec<_> = rows.collect();
        let Some(column) = number.filter(|&column| column < width) else {
            let full = rows.iter().find(|(_, cells)| cells.len() >= width);
            let (line, cells): (_, Vec<_>) = full
                .map(|(line, cells)| (*line, cells.iter().take(99).collect()))
                .unwrap_or_default();
            bail!(
                "this looks like a table, but no column is `{name}`; line {line} has: {}. Choose \
                 one with --column NAME or --column NUMBER, or pass --plain if each line is a URL",
                clip(&cells.join(" | "), 200)
            );
        };
        let rows_after = end_of_headings(&rows, column);
        Ok(Some(Table { splitter, column, width, heading: None, rows_after }))
    }

    /// Reads `sample`, and then the rest of the lines.
    pub fn read(
        mut self,
        mut sample: Vec<Line>,
        mut lines: Lines<impl Read>,
        sink: Sink<'_>,
    ) -> Result<()> {
        let first_rows =
            sample.split_off(sample.partition_point(|it| it.number <= self.rows_after));
        self.skip_titles(&sample, sink)?;
        let rows: Vec<_> =
            first_rows.iter().filter_map(|it| self.splitter.split(&it.text)).collect();
        let mut check = UrlCheck::new(rows.iter().map(|cells| cells.get(self.column)));
        lines.put_back(first_rows);
        while let Some(line) = lines.next()? {
            if line.number <= self.rows_after || self.is_comment(&line) {
                continue;
            }
            let item = match self.row(&line, &mut lines)? {
                Some(cells) => self.item(&line, &cells, &mut check).transpose(),
                None => Some(Err("a quote does not enclose a whole cell; \
                                  close it, and double the quotes inside"
                    .into())),
            };
            if let Some(item) = item {
                sink(Entry { line: line.number, item })?;
            }
        }
        Ok(())
    }

    /// Says which lines above the rows are left out, unless that is only the heading.
    fn skip_titles(&mut self, titles: &[Line], sink: Sink<'_>) -> Result<()> {
        if titles.len() > usize::from(self.heading.is_some()) {
            info!("the rows begin after line {}; the rest is taken for titles", self.rows_after);
        }
        for line in titles.iter().filter(|line| !line.is_comment()) {
            if self.splitter.split(&line.text).is_some_and(|it| it.iter().any(is_address)) {
                let cause = "this address is above the table's headings; move it, or remove it";
                sink(Entry { line: line.number, item: Err(cause.into()) })?;
            }
        }
        Ok(())
    }

    /// A full row that begins `#12` has a ticket's number in it, not a comment.
    fn is_comment(&self, line: &Line) -> bool {
        let is_short = || line.text.matches(self.splitter.separator).count() + 1 < self.width;
        line.is_comment() && (self.column == 0 || !may_be_row(line) || is_short())
    }

    /// The row that begins at `first`, with as many more lines as its quoted cells span.
    ///
    /// Such a row begins and ends on a line with an odd number of quotes, and has none between.
    /// The search stops at the next of those, so no line is read more than twice.
    fn row(&mut self, first: &Line, lines: &mut Lines<impl Read>) -> Result<Option<Cells>> {
        let cells = self.splitter.split(&first.text);
        if cells.is_some() || !has_odd_quotes(first) {
            return Ok(cells);
        }
        let (mut text, mut more) = (first.text.clone(), Vec::new());
        while !more.last().is_some_and(has_odd_quotes)
            && more.len() < ROW_LINES
            && text.len() < LINE_BYTES
            && let Some(line) = lines.next()?
        {
            text.extend(["\n", &line.text]);
            more.push(line);
        }
        let cells = self.splitter.split(&text);
        if cells.is_none() {
            lines.put_back(more);
        }
        Ok(cells)
    }

    /// `None` for an empty row, and for the headings again.
    fn item(
        &self,
        line: &Line,
        cells: &Cells,
        check: &mut UrlCheck,
    ) -> Result<Option<Item>, String> {
        let cell = line.legible(cells.get(self.column))?;
        let is_heading = self.heading.as_ref().is_some_and(|name| name.eq_ignore_ascii_case(cell));
        if (is_heading && !has_url(cells)) || cells.iter().all(str::is_empty) {
            Ok(None)
        } else if cells.iter().skip(self.width).any(|extra| !extra.is_empty()) {
            let (found, width, separator) = (cells.len(), self.width, self.splitter.separator);
            Err(format!(
                "the row has {found} cells, not {width}; quote any that holds {separator:?}"
            ))
        } else if cell.is_empty() {
            Err(format!("column {} is empty; give the row a URL", self.column + 1))
        } else if cell.contains('\n') {
            Err("the URL runs over several lines; look for a stray quote".into())
        } else if cell.contains(char::REPLACEMENT_CHARACTER) && !line.text.contains(cell) {
            // It is on a later line of the row, which `legible` has not seen.
            Err("the row is not UTF-8; save the file as UTF-8".into())
        } else {
            check.item(cell).map(Some)
        }
    }
}

/// A way to split lines, and how many lines of a sample it fits. The greater is the likelier.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Shape {
    lines: usize,
    has_tabs: bool,
    width: usize,
    separator: u8,
}

impl Shape {
    fn commonest(sample: &[Line]) -> Option<Shape> {
        let mut shapes = Vec::new();
        for separator in SEPARATORS {
            let mut splitter = Splitter::new(separator);
            let rows = sample.iter().filter_map(|line| splitter.split(line.trimmed()));
            let widths: Vec<_> = rows.map(|cells| cells.len()).filter(|&width| width > 1).collect();
            shapes.extend(widths.iter().map(|&width| {
                let lines = widths.iter().filter(|&&other| other == width).count();
                Shape { lines, has_tabs: separator == b'\t', width, separator }
            }));
        }
        shapes.into_iter().max()
    }
}

/// With no heading to go by: the last line of the titles and the one row of headings, or 0.
fn end_of_headings(rows: &[(u64, Cells)], column: usize) -> u64 {
    let names_a_work = |cells: &Cells| {
        cells.get(column).contains([':', '.', '/']) && !cells.get(column).contains(' ')
    };
    // Where the column holds bare words, a heading looks like any other row.
    if !rows.iter().any(|(_, cells)| names_a_work(cells)) {
        return 0;
    }
    let has_number = |cells: &Cells| cells.iter().any(|cell| cell.parse::<u64>().is_ok());
    let is_data = |cells: &Cells| names_a_work(cells) || has_url(cells) || has_number(cells);
    let mut end = 0;
    for (line, cells) in rows.iter().take_while(|(_, cells)| !is_data(cells)) {
        end = *line;
        if !cells.get(column).is_empty() && cells.iter().filter(|it| !it.is_empty()).count() > 1 {
            break;
        }
    }
    end
}

/// Only the rows below it tell the headings `#,url` from a comment.
fn are_rows(lines: &[Line], separator: u8) -> bool {
    let separator = char::from(separator);
    lines.iter().any(|it| it.text.contains(separator)) && !are_whole_addresses(lines, separator)
}

/// Whether a cell names a work, as no heading does. `dc:title` is a heading; `invoice:42` is not.
fn has_url(cells: &Cells) -> bool {
    let is_numbered = |cell: &str| cell.ends_with(|c: char| c.is_ascii_digit());
    cells.iter().any(|cell| is_address(cell) || (is_id(cell) && is_numbered(cell)))
}

/// Whether a line that begins with `#` could be a row all the same, as `#,url` is.
pub(super) fn may_be_row(line: &Line) -> bool {
    !line.trimmed().starts_with("# ") && line.text.contains(SEPARATORS.map(char::from))
}

/// Whether a line opens or closes a quoted cell that spans lines.
pub(super) fn has_odd_quotes(line: &Line) -> bool {
    line.text.matches('"').count() % 2 == 1
}
