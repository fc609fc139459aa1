//! Gathers a fast answer into large writes, without holding up a slow one.
//!
//! An API server's answer arrives one TLS record at a time, and hyper flushes after each. Passed on
//! so, every 16 KiB costs a frame, two system calls and a wake-up at each hop.

use std::io::{IoSlice, Result};
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, BufWriter, ReadBuf};

pub(crate) const GATHERED_BYTES: usize = 120 << 10;

/// A flush first lets other tasks run, and goes through once they have added nothing.
pub(crate) struct Gather<S> {
    stream: BufWriter<S>,
    has_grown: bool,
}

impl<S: AsyncWrite> Gather<S> {
    pub fn new(stream: S, bytes: usize) -> Self {
        Self { stream: BufWriter::with_capacity(bytes, stream), has_grown: false }
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for Gather<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        into: &mut ReadBuf,
    ) -> Poll<Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, into)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Gather<S> {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        pieces: &[IoSlice],
    ) -> Poll<Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write_vectored(context, pieces);
        self.has_grown |= written.is_ready();
        written
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Result<()>> {
        if std::mem::take(&mut self.has_grown) {
            // Its first poll puts this task behind all others that are ready.
            let _ = std::pin::pin!(tokio::task::yield_now()).poll(context);
            return Poll::Pending;
        }
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
