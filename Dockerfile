FROM python:3.13-slim AS build
RUN pip install --no-cache-dir uv
WORKDIR /source
ENV UV_PROJECT_ENVIRONMENT=/opt/taskflow
COPY pyproject.toml uv.lock ./
RUN uv sync --frozen --no-default-groups --no-install-project
COPY . .
RUN uv sync --frozen --no-default-groups --no-editable

FROM python:3.13-slim
RUN useradd --uid 10001 --create-home taskflow && install -d -o taskflow /data
COPY --from=build /opt/taskflow /opt/taskflow
ENV PATH=/opt/taskflow/bin:$PATH PYTHONUNBUFFERED=1
USER 10001
WORKDIR /home/taskflow
EXPOSE 3000
CMD ["taskflow", "serve"]
