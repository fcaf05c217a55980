//! AMQP by hand, for messages that other clients send and lapin can neither write nor read.

use std::{
    io::{Read, Write},
    net::{Ipv4Addr, TcpStream},
};

use crate::support::{Node, PATIENCE};

const METHOD: u8 = 1;
const HEADER: u8 = 2;
const BODY: u8 = 3;

pub struct Socket(TcpStream);

#[derive(Default)]
pub struct Properties<'a> {
    /// The fields of the header table, each from [`field`].
    pub headers: Vec<u8>,
    pub correlation_id: &'a [u8],
    pub reply_to: &'a [u8],
}

pub fn short(bytes: &[u8]) -> Vec<u8> {
    [&[u8::try_from(bytes.len()).unwrap()], bytes].concat()
}

pub fn long(bytes: &[u8]) -> Vec<u8> {
    [&u32::try_from(bytes.len()).unwrap().to_be_bytes(), bytes].concat()
}

/// A named text (`S`), array (`A`) or table (`F`).
pub fn field(name: &[u8], kind: u8, content: &[u8]) -> Vec<u8> {
    [short(name), vec![kind], long(content)].concat()
}

impl Socket {
    /// Logs in as guest, and opens channel 1 with confirms on.
    pub fn open(node: &Node) -> Socket {
        let mut socket = Socket(TcpStream::connect((Ipv4Addr::LOCALHOST, node.port())).unwrap());
        socket.0.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.0.write_all(b"AMQP\0\0\x09\x01").unwrap();
        socket.expect(10, 10);
        let login = [long(b""), short(b"PLAIN"), long(b"\0guest\0guest"), short(b"en_US")];
        socket.method(0, 10, 11, &login.concat());
        let limits = socket.expect(10, 30);
        socket.method(0, 10, 31, &[&limits[..6], &[0, 0]].concat());
        for (channel, class, method, arguments) in
            [(0, 10, 40, &b"\x01/\0\0"[..]), (1, 20, 10, b"\0"), (1, 85, 10, b"\0")]
        {
            socket.method(channel, class, method, arguments);
            socket.expect(class, method + 1);
        }
        socket
    }

    pub fn publish(
        &mut self,
        exchange: &str,
        routing_key: &[u8],
        properties: Properties,
        body: &[u8],
    ) {
        let address = [vec![0, 0], short(exchange.as_bytes()), short(routing_key), vec![0]];
        self.method(1, 60, 40, &address.concat());
        let header = [
            vec![0, 60, 0, 0],
            (body.len() as u64).to_be_bytes().into(),
            // Which properties follow.
            vec![0b0010_0110, 0],
            long(&properties.headers),
            short(properties.correlation_id),
            short(properties.reply_to),
        ];
        self.send(HEADER, 1, &header.concat());
        self.send(BODY, 1, body);
        self.expect(60, 80);
    }

    /// Takes a queue's next message, if it has one, and returns its body.
    pub fn get(&mut self, queue: &str) -> Option<Vec<u8>> {
        self.method(1, 60, 70, &[vec![0, 0], short(queue.as_bytes()), vec![1]].concat());
        if self.receive().starts_with(&[0, 60, 0, 72]) {
            return None;
        }
        let size = u64::from_be_bytes(self.receive()[4..12].try_into().unwrap());
        let mut body = Vec::new();
        while (body.len() as u64) < size {
            body.extend(self.receive());
        }
        Some(body)
    }

    fn method(&mut self, channel: u8, class: u8, method: u8, arguments: &[u8]) {
        self.send(METHOD, channel, &[&[0, class, 0, method], arguments].concat());
    }

    fn send(&mut self, kind: u8, channel: u8, payload: &[u8]) {
        self.0.write_all(&[vec![kind, 0, channel], long(payload), vec![0xCE]].concat()).unwrap();
    }

    /// The arguments of the next method, which must be this one.
    fn expect(&mut self, class: u8, method: u8) -> Vec<u8> {
        let mut payload = self.receive();
        assert!(payload.starts_with(&[0, class, 0, method]), "{}", payload.escape_ascii());
        payload.split_off(4)
    }

    fn receive(&mut self) -> Vec<u8> {
        let mut preamble = [0; 7];
        self.0.read_exact(&mut preamble).unwrap();
        let size = u32::from_be_bytes(preamble[3..].try_into().unwrap());
        let mut payload = vec![0; size as usize + 1];
        self.0.read_exact(&mut payload).unwrap();
        payload.pop();
        payload
    }
}
