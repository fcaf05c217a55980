//! Standard output, as words or as JSON Lines. Nothing printed here can steer a terminal.

use std::{
    borrow::Cow,
    io::{self, IsTerminal, Write},
    time::SystemTime,
};

use anyhow::{Result, bail};
use comfy_table::{Table, presets::NOTHING};
use futures_util::{Stream, TryStreamExt};
use serde::Serialize;

use super::{Global, Usage};
use crate::protocol::{Span, Time, clip};

/// A long listing is printed as several tables, so that it need not fit in memory.
const TABLE_ROWS: usize = 1_000;

#[derive(Clone, Copy)]
pub(super) struct Output {
    pub json: bool,
}

/// An item of a listing.
pub(super) trait Row: Serialize {
    const HEADINGS: &[&str];
    /// What is said in place of an empty table.
    const NONE: &str;

    fn cells(&self) -> Vec<String>;
}

impl Output {
    pub fn new(global: &Global) -> Output {
        Output { json: global.json }
    }

    /// One line: `value`, or the same in `words`.
    pub fn say(self, value: &impl Serialize, words: impl AsRef<str>) -> Result<()> {
        if self.json { print(&json_line(value)?) } else { print(&safe(words.as_ref())) }
    }

    /// `value`, or its facts under their labels. Those that are `None` are left out.
    pub fn describe(self, value: &impl Serialize, facts: &[(&str, Option<String>)]) -> Result<()> {
        if self.json {
            return print(&json_line(value)?);
        }
        let told = || facts.iter().filter_map(|(label, fact)| Some((label, fact.as_ref()?)));
        let width = told().map(|(label, _)| label.len()).max().unwrap_or_default();
        told().try_for_each(|(label, fact)| print(&format!("{label:width$}  {}", safe(fact))))
    }

    pub async fn list<T: Row>(self, mut rows: impl Stream<Item = Result<T>> + Unpin) -> Result<()> {
        let (mut cells, mut is_empty) = (Vec::new(), true);
        while let Some(row) = rows.try_next().await? {
            is_empty = false;
            if self.json {
                print(&json_line(&row)?)?;
                continue;
            }
            cells.push(row.cells());
            if cells.len() == TABLE_ROWS {
                print_table(T::HEADINGS, &std::mem::take(&mut cells))?;
            }
        }
        if is_empty && !self.json { print(T::NONE) } else { print_table(T::HEADINGS, &cells) }
    }
}

fn print_table(headings: &[&str], rows: &[Vec<String>]) -> Result<()> {
    if rows.is_empty() {
        return Ok(());
    }
    let mut table = Table::new();
    table.load_style(NOTHING).set_header(headings.iter().map(|heading| heading.to_uppercase()));
    table.add_rows(rows.iter().map(|row| row.iter().map(|cell| safe(cell))));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    print(&table.trim_fmt())
}

/// `println!` would panic on a closed pipe.
pub(super) fn print(text: &str) -> Result<()> {
    Ok(writeln!(io::stdout().lock(), "{text}")?)
}

/// A line on standard error, which is not part of a command's result.
pub(super) fn note(text: &str) {
    let _ = writeln!(io::stderr().lock(), "{}", safe(text));
}

/// Controls, and the marks that reorder a line or break it.
pub(in crate::cli) fn steers(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

pub(super) fn safe(text: &str) -> Cow<'_, str> {
    replace_steering(text, |c| c.escape_default().collect())
}

/// Carried JSON may have line ends between its tokens, and its strings may hold C1 controls.
pub(super) fn json_line(value: &impl Serialize) -> Result<String> {
    let escape = |c| match c {
        '\n' | '\r' | '\t' => " ".into(),
        _ => format!("\\u{:04x}", u32::from(c)),
    };
    Ok(replace_steering(&serde_json::to_string(value)?, escape).into_owned())
}

fn replace_steering(text: &str, escape: impl Fn(char) -> String) -> Cow<'_, str> {
    if !text.contains(steers) {
        return text.into();
    }
    text.chars().map(|c| if steers(c) { escape(c) } else { c.into() }).collect::<String>().into()
}

/// One word of a shell command, for advice that is meant to be pasted.
pub(super) fn shell_word(text: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-+=.,:/@%".contains(c);
    if !text.is_empty() && text.chars().all(is_plain) {
        text.into()
    } else if text.contains(steers) {
        format!("$'{}'", text.as_bytes().escape_ascii())
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}

/// The start of a text, for a table's cell.
pub(super) fn brief(text: &str, bytes: usize) -> String {
    if text.len() <= bytes { text.into() } else { format!("{}…", clip(text, bytes)) }
}

pub(super) fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".into(), |value| value.to_string())
}

pub(super) fn now() -> Time {
    SystemTime::now().into()
}

/// As in "2030-01-31T08:00:00Z (in 5m 3s)".
pub(super) fn moment(time: Time) -> String {
    format!("{:.0} ({})", time.timestamp(), relative(time))
}

pub(super) fn relative(time: Time) -> String {
    let now = now();
    if time > now { format!("in {}", rough(time - now)) } else { rough(now - time) + " ago" }
}

/// Its two largest units.
fn rough(span: Span) -> String {
    match span.0 / 1_000 {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3_600 => format!("{}m {}s", seconds / 60, seconds % 60),
        seconds @ ..86_400 => format!("{}h {}m", seconds / 3_600, seconds / 60 % 60),
        seconds => format!("{}d {}h", seconds / 86_400, seconds / 3_600 % 24),
    }
}

/// As in "1 job" and "1,200 jobs".
pub(super) fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", indicatif::HumanCount(count), if count == 1 { "" } else { "s" })
}

#[derive(clap::Args)]
pub(crate) struct Consent {
    /// Do not ask first
    #[arg(long, short, env = "WARRENER_YES", value_parser = clap::builder::BoolishValueParser::new())]
    pub yes: bool,
}

impl Consent {
    /// `deed` completes "This will".
    pub fn obtain(&self, deed: &str) -> Result<()> {
        if self.yes {
            return Ok(());
        }
        if !io::stdin().is_terminal() {
            bail!(Usage(format!(
                "this would {deed}; pass --yes, since there is no terminal to ask"
            )));
        }
        write!(io::stderr(), "This will {}. Go on? [y/N] ", safe(deed))?;
        let mut reply = String::new();
        io::stdin().read_line(&mut reply)?;
        if !matches!(&*reply.trim().to_lowercase(), "y" | "yes") {
            bail!("nothing was changed");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Json;

    #[test]
    fn json_stays_on_one_line_and_means_the_same() {
        let text = "{\n\t\"a\": \"\u{9b}2J\u{202e}\\n\"\r\n}";
        let line = json_line(&Json::from_text(text.into()).unwrap()).unwrap();
        assert!(line.is_ascii() && !line.contains(steers), "{line}");
        let read = |text| serde_json::from_str::<serde_json::Value>(text).unwrap();
        assert_eq!(read(&line), read(text));
    }

    #[test]
    fn a_shell_reads_a_word_back_as_it_was() {
        for word in ["a:1", "", "it's $(x) `y` *", "\x1b[2J'\\\n\u{202e}é"] {
            let script = format!("printf %s {}", safe(&shell_word(word)));
            let shell = std::process::Command::new("bash").args(["-c", &script]).output().unwrap();
            assert_eq!(String::from_utf8(shell.stdout).unwrap(), word);
        }
    }
}
