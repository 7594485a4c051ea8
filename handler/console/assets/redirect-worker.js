// A large download redirects to S3. A page's fetch can send the API key, but cannot see the redirect's URL
// or read from the bucket. A navigation can follow the redirect, but cannot send the key. So this service
// worker answers a navigation with the API's redirect, which the browser then follows without the key.

const tickets = new Map();

self.onmessage = ({ data, ports }) => {
  tickets.set(data.ticket, data);
  ports[0].postMessage("ready");
};

self.onfetch = (event) => {
  const download = tickets.get(event.request.url);
  if (!tickets.delete(event.request.url)) return;
  const headers = download.authorization ? { authorization: download.authorization } : {};
  event.respondWith(fetch(download.url, { headers, redirect: "manual", cache: "no-store" }));
};
