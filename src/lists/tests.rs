use std::io::{self, Cursor, Write};

use flate2::{Compression, write::GzEncoder};

use super::*;
use crate::protocol::Json;

const A: &str = "https://example.org/a?x=1,2&y=3";
const B: &str = "https://example.org/café#top";

fn entries_of(input: impl Read + Send + 'static, layout: &Layout) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    read(Lines::decode(input)?, layout, |entry| {
        entries.push(entry);
        Ok(())
    })?;
    Ok(entries)
}

/// Each URL or job, or `!` and the number of a bad line.
fn listed(bytes: impl Into<Vec<u8>>, layout: &Layout) -> Vec<String> {
    let show = |entry: Entry| match entry.item {
        Ok(Item::Url(url)) => url,
        Ok(Item::Job(job)) => job.text().to_owned(),
        Err(_) => format!("!{}", entry.line),
    };
    entries_of(Cursor::new(bytes.into()), layout).unwrap().into_iter().map(show).collect()
}

fn guessed(bytes: impl Into<Vec<u8>>) -> Vec<String> {
    listed(bytes, &Layout::default())
}

fn refusal(bytes: impl Into<Vec<u8>>) -> String {
    entries_of(Cursor::new(bytes.into()), &Layout::default()).unwrap_err().to_string()
}

fn column(column: &str) -> Layout {
    Layout { column: Some(column.into()), plain: false }
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn every_form_in_every_encoding_gives_the_clean_list() {
    let escaped = A.replace('&', "&amp;");
    let sitemap = format!("<urlset><url><loc>{A}</loc></url><url><loc>{B}</loc></url></urlset>");
    let forms = [
        format!("{A}\n{B}"),
        format!("\n# seeds\n  {A}\t\n\n{B}   # the café\n\u{a0}\n\x1a"),
        format!("\"{A}\"\n\"{B}\"\n"),
        format!("URL\n{A}\n\"{B}\"\n"),
        format!("id,url,note\n1,\"{A}\",\"two\nlines, \"\"quoted\"\"\"\n2,{B},5\" disk\n,,\n"),
        format!("sep=;\nSeeds, March;;\n\n\"Name\"; \" Url \"\nx; {A}\nname;url\ny;{B};\n"),
        format!("\tnote\turl\n\t\t{A}\n# a comment\n\t\t{B}\n"),
        format!("note, url\n\"a, b\" , \"{A}\"\n\"<?xml?>\", {B}\n"),
        format!("note,url\n\"a\n# b\",\"{A}\"\n\"c\n# d\n\",{B}\n"),
        format!("Updated:2024-01-01\nnote,url\n\"a\n# b\",\"{A}\"\n\"c\n# d\n\",{B}\n"),
        format!("#|url\n#1|{A}\n#2|{B}\n"),
        format!(
            "\n<?xml version=\"1.0\"?>\n<urlset xmlns:image=\"i\"><url><loc>\n {escaped}\n</loc>\
             <image:image><image:loc>no</image:loc></image:image></url>\n\
             <url><loc><![CDATA[{B}]]></loc></url></urlset>"
        ),
        format!("\t\u{feff}<?xml version=\"1.0\"?>\n{sitemap}\n<!-- cached --> 0.2 s <br> &x < \0"),
        format!("HTTP/1.1 200 OK\n\nNotice: <b>x</b>, line 3<br><?xml version=\"1.0\"?>{sitemap}"),
        format!("<br />\n<b>Warning</b>: late<br>\n<urlset/>{sitemap}<html>"),
        format!(
            "<rss><channel><link>https://example.org/</link><image><link>https://i/</link></image>\
             <item><link>{A}</link><atom:link rel=\"self\" href=\"https://no/\"/></item>\n\
             <item><title>a, url, b</title><link>{B}</link></item></channel></rss>"
        ),
        format!(
            "<feed><link href=\"https://no/\"/><entry><link href=\"{escaped}\"/></entry></feed>\n\
             <rdf:RDF><item><link>{B}</link></item></rdf:RDF>"
        ),
        format!("<s:urlset><s:url><s:loc>{A}</s:loc></s:url><url><loc>{B}</loc></url></s:urlset>"),
    ];
    for form in forms {
        for text in ["\n", "\r\n", "\r"].map(|end| form.replace('\n', end)) {
            let marked = format!("\u{feff}{text}");
            let encodings: [Vec<u8>; 4] = [
                text.clone().into(),
                marked.clone().into(),
                marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
                marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            ];
            for bytes in encodings {
                assert_eq!(guessed(gzip(&bytes)), [A, B], "gzip of {text:?}");
                assert_eq!(guessed(bytes), [A, B], "{text:?}");
            }
        }
    }
}

#[test]
fn jobs_pass_unchanged_and_come_out_of_dead_entries() {
    let job = r#"{"url":"a","payload":12345678901234567890123}"#;
    let list = format!("# jobs\n{job}\n{{\"url\":\n\n{{\"error\":\"x\",\"job\":{job}}}\n[1]\n");
    assert_eq!(guessed(list), [job, "!3", job, "!6"]);
}

#[test]
fn no_comment_decides_the_form() {
    let stray_quote = "https://example.org/5\"";
    let comments = ["# name, url, notes", "#name,url,notes", "# from <urlset>", "#from, <urlset>"];
    for first in [B.to_owned(), format!("{B} # home"), format!("\"{B}\"")] {
        for second in [B, stray_quote] {
            for comment in comments {
                for place in 0..=3 {
                    let mut lines = vec![&*first, second, A];
                    lines.insert(place, comment);
                    assert_eq!(guessed(lines.join("\n")), [B, second, A], "{lines:?}");
                }
            }
        }
    }
}

#[test]
fn a_job_is_never_taken_for_a_url() {
    let job = r#"{"url":"a","worker":"b"}"#;
    assert_eq!(
        guessed(format!("```json\n{job}\n{job}\n{job}\n```\n")),
        ["!1", job, job, job, "!5"]
    );
    assert_eq!(guessed(format!("{B}\n{job}\n")), [B, job]);
}

#[test]
fn a_bad_line_is_numbered_and_spoils_no_other() {
    assert_eq!(guessed(format!("\r\n\r\nMy seeds\r\nlinks\r\n{A}\r\n{B}")), ["!3", "!4", A, B]);
    assert_eq!(guessed(&b"a:1\ncaf\xe9:2\na:3"[..]), ["a:1", "!2", "a:3"]);
    assert_eq!(guessed(format!("a:1\n{}\na:3", "x".repeat(5 << 20))), ["a:1", "!2", "a:3"]);
    let table = format!("url,note\n\"a:1,x\n{B},\"y\"\n,z\n{A},unquoted\nTotal,4\n");
    assert_eq!(guessed(table), ["!2", B, "!4", "!5", "!6"]);
    let sitemap = "<urlset>\n<url><loc>a&nbsp;</loc></url>\n<url><loc>http://&#98;</loc></url>\n\
        <url><loc>/c</loc></url>\n<url/>\n<loc>http://d</loc></urlset>\r\nhttp://e\n";
    assert_eq!(guessed(sitemap), ["!2", "http://b", "!4", "!5", "!6", "!7"]);
}

#[test]
fn only_the_url_column_need_be_utf8() {
    assert_eq!(guessed(&b"name;url\ncaf\xe9;a:1\nx;caf\xe9:2\n"[..]), ["a:1", "!3"]);
}

#[test]
fn a_column_is_chosen_by_heading_or_number() {
    let table = format!("Seeds\nid;Link\n2;{A}\n3;{B}\n");
    assert_eq!(listed(&*table, &column("link")), [A, B]);
    assert_eq!(listed(&*table, &column("2")), [A, B]);
    assert_eq!(listed(format!("{A}\tx\n{B}\ty\n"), &column("1")), [A, B]);
    assert_eq!(listed("a:1,Smith, Inc\na:2,x\na:3,y\n", &column("1")), ["!1", "a:2", "a:3"]);
}

#[test]
fn what_is_ambiguous_is_refused_with_its_cause() {
    let says = |bytes: &[u8], cause: &str| {
        let message = refusal(bytes);
        assert!(message.contains(cause), "{message}");
    };
    says(b"id,link\n1,https://a\n", "line 1 has: id | link");
    says(b"https://a/1,2\nhttps://a/3,4\n", "--plain");
    says(b"url,URL\na,b\n", "several columns");
    says(b"[\n{\"url\":\"a\"}\n]", "jq -c");
    says(b"PK\x03\x04\x14\0\0\0", "not text");
    says(b"a\0:\x001\0\n\0", "not text in UTF-8");
    says(b"link,type\nhttps://a/1,url\nhttps://a/2,url\n", "line 1 has: link | type");
    says(b"id,type\ninvoice:1,url\ninvoice:2,pdf\n", "line 1 has: id | type");
    says(b"https://a/?id=1,Shop\nhttps://a/?id=2,Bar\n", "--column NUMBER");
    says(b"<opml><body/></opml>", "no <urlset>");
    says(b"<sitemapindex><sitemap>", "index of sitemaps");
    says(b"<!DOCTYPE html><html>", "<html>");
    says(b"<urlset>\n<url><loc>a</loc>", "line 2: the sitemap breaks off");
    let plain = Layout { column: None, plain: true };
    assert_eq!(listed("a 1,2\n<b> 3,4\n", &plain), ["a 1,2", "<b> 3,4"]);
}

#[test]
fn a_gzip_file_that_breaks_off_is_an_error() {
    let mut packed = gzip(format!("{A}\n").repeat(100).as_bytes());
    packed.truncate(packed.len() - 12);
    assert!(entries_of(Cursor::new(packed), &Layout::default()).is_err());
}

#[test]
fn a_url_is_handed_on_before_more_is_read() {
    struct Stalled;
    impl Read for Stalled {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(io::Error::other("stalled"))
        }
    }
    let lines = Lines::decode(Cursor::new(format!("{B}\n")).chain(Stalled)).unwrap();
    let ended = read(lines, &Layout::default(), |entry| bail!("got line {}", entry.line));
    assert_eq!(ended.unwrap_err().to_string(), "got line 1");
}

#[test]
fn among_web_addresses_a_line_that_is_none_is_named() {
    let strays = "example.org/c 'https://example.org/c' URLs: htps://example.org/c /c https:// \
        mailto:a@example.org https://example.org/c, https://example.org,x https://a/1,https://a/2";
    for stray in strays.split(' ') {
        assert_eq!(guessed(format!("{stray}\n{B}\n{B}\n")), ["!1", B, B]);
        assert_eq!(guessed(format!("{B}\n{stray}\n{B}\n")), [B, "!2", B]);
    }
    assert_eq!(guessed(format!("url\n{A}\nexample.org\n{A} {B}\n")), [A, "!3", "!4"]);
    assert_eq!(guessed(format!("IDs:\na:1\na:2\n{B}\n")), ["!1", "a:1", "a:2", B]);
    assert_eq!(guessed(format!("url,source\nA1,{B}\n")), ["A1"]);
}

#[test]
fn addresses_with_separators_in_them_are_no_table() {
    let lists = [
        ["https://a/1,2", "https://a/3,4", "https://a/5"],
        ["https://a/?ids=1,2", "https://a/@52.5,-13.4", "https://a/?tags=red,blue"],
        ["https://a/news,1.html", "https://a/w_1,h_2/x.jpg", "https://a/wiki/Paris,_Texas"],
        ["https://a/1;jsessionid=x", "https://a/2;jsessionid=y", "https://a/3;jsessionid=z"],
    ];
    for list in lists {
        assert_eq!(guessed(list.join("\n")), list);
    }
}

#[test]
fn no_row_is_taken_for_a_title_or_a_heading() {
    assert_eq!(listed(format!("link;type\n{A};url\n{B};link\n"), &column("link")), [A, B]);
    assert_eq!(listed(format!("1;\n2;none\n3;{B}\n"), &column("2")), ["!1", "!2", B]);
    assert_eq!(listed(format!("name;site\nacme;none\nbeta;{B}\n"), &column("2")), ["!2", B]);
    assert_eq!(listed(format!("{B},x\n"), &column("1")), [B]);
    assert_eq!(guessed(format!("{A};x\nurl;note\n{B};y\n")), ["!1", B]);
}

#[test]
fn stray_quotes_on_every_row_spoil_each_row_alone() {
    for row in ["http://a/1,x\",\"y\n", "http://a/1,x,\"y\n"] {
        let entries = guessed(format!("url,a,b\n{}{B},x,y\n", row.repeat(3_000)));
        assert_eq!((entries.len(), &*entries[2_999], &*entries[3_000]), (3_001, "!3001", B));
    }
}

#[test]
fn jobs_as_pandas_writes_them_are_tidied() {
    let job =
        r#"{"attempts":2.5,"lane":null,"payload":{"priority":1.0},"priority":-2.0,"url":"a"}"#;
    let tidied = r#"{"attempts":2.5,"payload":{"priority":1.0},"priority":-2,"url":"a"}"#;
    assert_eq!(guessed(job), [tidied]);
}

#[test]
fn a_record_of_done_work_keeps_only_what_names_it() {
    let item = |text: &str| Item::Job(Json::from_text(text.into()).unwrap());
    let scraped = item(r#"{"title":"A","url":"a","priority":"high","worker":"w"}"#);
    assert_eq!(scraped.into_done(), item(r#"{"url":"a","worker":"w"}"#));
}

#[test]
fn what_follows_a_gzip_is_read_too() {
    assert_eq!(guessed([gzip(b"a:1\n"), gzip(b"a:2\n"), b"a:3\n".into()].concat()).len(), 3);
}

#[test]
fn a_sitemap_of_one_long_line_is_read_whole() {
    let page = format!("<url><loc>{B}</loc><x>{}</x></url>", "é".repeat(1 << 20));
    assert_eq!(guessed(format!("\t<urlset>{}</urlset>", page.repeat(3))), [B; 3]);
}

#[test]
fn long_lines_are_not_gathered_for_the_sample() {
    let line = format!("{}\n", ",".repeat(SAMPLE_BYTES));
    let mut lines = Lines::decode(Cursor::new(line.repeat(3))).unwrap();
    assert_eq!(sample(&mut lines, None).unwrap().0.len(), 1);
}
