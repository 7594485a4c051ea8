// A large download redirects to S3. A page can send the key but cannot see the link, and the bucket lets no
// page read from it. A navigation can follow the link but cannot send the key. This service worker joins the
// two: it answers a navigation with the API's redirect, which the browser then follows without the key.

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
