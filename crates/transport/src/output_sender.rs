//! Sends an agent's output without loss, over connections that come and go.
//!
//! The coordinator answers with the number of frames that it has taken: once as a connection
//! begins, and then as frames arrive. The sender keeps the others, and sends them again.

use crate::connect::{Redial, RedialError};
use crate::secure::{Decryptor, Detached, Encryptor, encrypted_length};
use crate::{Purpose, frame};
use nix::sys::socket::{MsgFlags, recv};
use rankrun_sys::Ignore;

use std::collections::VecDeque;
use std::io::{self, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use tokio::runtime::Handle;
use tokio::sync::Notify;

/// A connection that gets no answer for this long is replaced, since TCP's own retries back off to minutes.
const SILENCE: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_secs(1);
const ANSWER: usize = frame::HEADER + encrypted_length(size_of::<u64>());

/// The current connection, until the sender is closed.
#[derive(Clone)]
pub struct Closer {
    stream: Arc<Mutex<Option<Arc<TcpStream>>>>,
    has_ended: Arc<AtomicBool>,
    /// Ends a call that is dialling.
    closed: Arc<Notify>,
}

impl Closer {
    fn lock(&self) -> MutexGuard<'_, Option<Arc<TcpStream>>> {
        self.stream.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The job has ended, so a coordinator that is gone will not come back.
    /// One that has not said so is lost already.
    pub fn job_has_ended(&self, was_told: bool) {
        self.has_ended.store(true, Ordering::Relaxed);
        if !was_told {
            self.close(Shutdown::Both);
        }
    }

    /// [`Shutdown::Both`] also ends a call that waits for the coordinator.
    pub fn close(&self, how: Shutdown) {
        if let Some(stream) = self.lock().take() {
            stream.shutdown(how).ignore("closing the output connection");
        }
        self.closed.notify_one();
    }
}

/// Its methods block for as long as the coordinator cannot be reached.
pub struct OutputSender {
    current: Closer,
    redial: Redial,
    purpose: Purpose,
    /// Runs the handshakes.
    runtime: Handle,
    encryptor: Encryptor,
    decryptor: Decryptor,
    /// Not encrypted, since each connection has its own keys.
    unacknowledged: VecDeque<Vec<u8>>,
    acknowledged: u64,
    /// The one that has counted `acknowledged`.
    coordinator: u64,
    /// The start of an answer from the coordinator.
    partial: Vec<u8>,
}

fn configure(stream: TcpStream) -> io::Result<Arc<TcpStream>> {
    stream.set_nonblocking(false)?;
    crate::ports::set_keepalive(&stream, SILENCE, SILENCE)?;
    Ok(stream.into())
}

impl OutputSender {
    pub fn new(
        first: Detached,
        redial: Redial,
        purpose: Purpose,
        runtime: Handle,
    ) -> io::Result<(Self, Closer)> {
        let current = Closer {
            stream: Arc::new(Mutex::new(Some(configure(first.stream)?))),
            has_ended: Arc::default(),
            closed: Arc::default(),
        };
        let sender = Self {
            current: current.clone(),
            coordinator: redial.coordinator(),
            redial,
            purpose,
            runtime,
            encryptor: first.encryptor,
            decryptor: first.decryptor,
            unacknowledged: VecDeque::new(),
            acknowledged: 0,
            partial: Vec::new(),
        };
        Ok((sender, current))
    }

    fn stream(&self) -> io::Result<Arc<TcpStream>> {
        self.current
            .lock()
            .clone()
            .ok_or_else(|| io::Error::other("the coordinator was lost"))
    }

    pub fn send(&mut self, frame: Vec<u8>) -> io::Result<()> {
        let stream = self.stream()?;
        let written = (&*stream).write_all(&self.encryptor.frame(&frame)?);
        self.unacknowledged.push_back(frame);
        match written.and_then(|()| self.read_answers(&stream, MsgFlags::MSG_DONTWAIT)) {
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => self.reconnect(&error),
            _ => Ok(()),
        }
    }

    /// Waits until the coordinator has taken all that was sent.
    pub fn flush(&mut self) -> io::Result<()> {
        while !self.unacknowledged.is_empty() {
            let stream = self.stream()?;
            if let Err(error) = self.read_answers(&stream, MsgFlags::empty()) {
                self.reconnect(&error)?;
            }
        }
        Ok(())
    }

    /// Forgets the frames that may not have arrived, and gives their size.
    pub fn take_unacknowledged(&mut self) -> u64 {
        self.unacknowledged
            .drain(..)
            .map(|frame| frame.len() as u64)
            .sum()
    }

    /// `true` if a whole number has come.
    fn read_answers(&mut self, stream: &TcpStream, flags: MsgFlags) -> io::Result<bool> {
        let mut buffer = [0; 1024];
        let length = match recv(stream.as_raw_fd(), &mut buffer, flags) {
            Err(nix::Error::EINTR) => return Ok(false),
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            length => length?,
        };
        self.partial.extend(&buffer[..length]);
        let whole = self.partial.len() / ANSWER * ANSWER;
        for answer in self.partial.drain(..whole).as_slice().chunks(ANSWER) {
            let count = self.decryptor.decrypt(&answer[frame::HEADER..])?;
            let count = u64::from_le_bytes(count.try_into().or(Err(io::ErrorKind::InvalidData))?);
            while self.acknowledged < count && self.unacknowledged.pop_front().is_some() {
                self.acknowledged += 1;
            }
        }
        Ok(whole > 0)
    }

    fn reconnect(&mut self, error: &io::Error) -> io::Result<()> {
        tracing::debug!(%error, "the output connection has ended");
        loop {
            self.stream()?;
            if std::mem::replace(&mut self.coordinator, self.redial.coordinator())
                != self.coordinator
            {
                self.acknowledged = 0;
            }
            let dialled = self.runtime.block_on(async {
tokio::select! {
    dialled = self.redial.clone().connect(self.purpose) => dialled?.detach().or(Err(RedialError::NoAnswer)),
    () = self.current.closed.notified() => Err(RedialError::NoAnswer),
}
});
            match dialled {
                Ok(stream) => {
                    if self.resend(stream).ignore("sending output again").is_some() {
                        return Ok(());
                    }
                }
                Err(RedialError::Gone) if self.current.has_ended.load(Ordering::Relaxed) => {
                    self.current.close(Shutdown::Both)
                }
                // Until the job has ended, the connection for messages decides when to give up.
                Err(_) => {}
            }
            self.stream()?;
            std::thread::sleep(RETRY);
        }
    }

    fn resend(&mut self, new: Detached) -> io::Result<()> {
        let stream = configure(new.stream)?;
        (self.encryptor, self.decryptor) = (new.encryptor, new.decryptor);
        *self
            .current
            .lock()
            .as_mut()
            .ok_or(io::ErrorKind::NotConnected)? = Arc::clone(&stream);
        self.partial.clear();
        while !self.read_answers(&stream, MsgFlags::empty())? {}
        self.unacknowledged
            .iter()
            .try_for_each(|frame| (&*stream).write_all(&self.encryptor.frame(frame)?))
    }
}
