// Swagger UI saves a text file from `response.text()`, which drops the byte-order mark that Excel needs.
async function fetchKeepingTheMark(url, options) {
  const response = await fetch(url, options);
  response.text = async () => new TextDecoder("utf-8", { ignoreBOM: true }).decode(await response.arrayBuffer());
  return response;
}

SwaggerUIBundle({
  url: "/openapi.json",
  dom_id: "#docs",
  validatorUrl: null,
  deepLinking: true,
  requestInterceptor: (request) => Object.assign(request, { userFetch: fetchKeepingTheMark }),
});
