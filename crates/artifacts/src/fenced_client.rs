//! S3's client, which checks the Lease before each write. The library tries a request again by
//! itself, and sends a large upload in parts, so one check at the start would not do.

use farside_cluster::lease::check_leadership;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
    ReqwestConnector,
};

#[derive(Debug)]
pub(crate) struct FencedConnector;

impl HttpConnector for FencedConnector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(Fenced(ReqwestConnector::default().connect(options)?)))
    }
}

#[derive(Debug)]
struct Fenced(HttpClient);

#[async_trait::async_trait]
impl HttpService for Fenced {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        if !request.method().is_safe() {
            // The library does not try again after an error of this kind.
            check_leadership().map_err(|error| HttpError::new(HttpErrorKind::Unknown, error))?;
        }
        self.0.execute(request).await
    }
}
