//! Reading in large pieces, with no buffer kept for a connection that is silent.
//!
//! rustls alone reads 4 KiB at a time, a system call for each. A buffer for each of a fleet's
//! connections would be most of the hub's memory.

use std::cell::Cell;
use std::io::{IoSlice, Result};
use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

const READ_BYTES: usize = 64 << 10;

thread_local! {
    static SPARE_BUFFER: Cell<Option<Box<[u8]>>> = const { Cell::new(None) };
}

pub(crate) struct PooledReader<S> {
    stream: S,
    /// With the part of it that is yet to be passed on.
    unread: Option<(Box<[u8]>, Range<usize>)>,
}

impl<S> PooledReader<S> {
    pub fn new(stream: S) -> Self {
        Self { stream, unread: None }
    }

    pub fn stream(&self) -> &S {
        &self.stream
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for PooledReader<S> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context, buf: &mut ReadBuf) -> Poll<Result<()>> {
        let Self { stream, unread } = self.get_mut();
        let (buffer, mut range, outcome) = match unread.take() {
            Some((buffer, range)) => (buffer, range, Poll::Ready(Ok(()))),
            None => {
                let mut buffer = SPARE_BUFFER.take().unwrap_or_else(|| vec![0; READ_BYTES].into());
                let mut read = ReadBuf::new(&mut buffer);
                let outcome = Pin::new(stream).poll_read(cx, &mut read);
                let length = read.filled().len();
                (buffer, 0..length, outcome)
            }
        };
        let length = range.len().min(buf.remaining());
        buf.put_slice(&buffer[range.start..][..length]);
        range.start += length;
        match range.is_empty() {
            true => SPARE_BUFFER.set(Some(buffer)),
            false => *unread = Some((buffer, range)),
        }
        outcome
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for PooledReader<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, buf: &[u8]) -> Poll<Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        bufs: &[IoSlice],
    ) -> Poll<Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
