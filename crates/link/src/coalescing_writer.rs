//! Coalesces a fast response into large writes, without delaying a slow one.
//!
//! An API server's response arrives one TLS record at a time, and hyper flushes after each. Passed
//! on so, every 16 KiB costs a frame, two system calls and a wake-up at each hop.

use std::io::{IoSlice, Result};
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, BufWriter, ReadBuf};

pub(crate) const WRITE_BUFFER_BYTES: usize = 120 << 10;

/// A flush first lets other tasks run, and goes through once they have added nothing.
pub(crate) struct CoalescingWriter<S> {
    stream: BufWriter<S>,
    has_grown: bool,
}

impl<S: AsyncWrite> CoalescingWriter<S> {
    pub fn new(stream: S, capacity: usize) -> Self {
        Self { stream: BufWriter::with_capacity(capacity, stream), has_grown: false }
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for CoalescingWriter<S> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context, buf: &mut ReadBuf) -> Poll<Result<()>> {
        Pin::new(&mut self.get_mut().stream).poll_read(cx, buf)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for CoalescingWriter<S> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, buf: &[u8]) -> Poll<Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        bufs: &[IoSlice],
    ) -> Poll<Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write_vectored(cx, bufs);
        self.has_grown |= written.is_ready();
        written
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Result<()>> {
        if std::mem::take(&mut self.has_grown) {
            // Its first poll puts this task behind all others that are ready.
            let _ = std::pin::pin!(tokio::task::yield_now()).poll(cx);
            return Poll::Pending;
        }
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
